"""Run the audit's search for secrets on each package that `corpus` fetched, and list its findings.

python -m benchmarks.secrets.false_findings FOLDER [PART...]
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.secrets.corpus import packages
from tightbox.audits.analyser import observe
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.workload import Access, Tree, Workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["first", "second", "third", "fourth"])
    options = parser.parse_args()
    (search,) = (each for each in ANALYSERS if each.id == "credentials.foreign-secrets")
    for part in options.parts:
        chosen = (each for each in packages() if each.part == part)
        folders = sorted({each.folder(options.folder.resolve()) for each in chosen})
        size = findings = held = seconds = 0.0
        for folder in folders:
            files = (each for each in folder.rglob("*") if each.is_file() and not each.is_symlink())
            size += sum(each.stat().st_size for each in files)
            target = "/" if folder.name == "debian" else "/workspace"
            workload = Workload(trees=(Tree("mount", folder, target, Access.READ_ONLY, "."),))
            started = time.process_time()
            result = observe(search, workload)
            seconds += time.process_time() - started
            findings += len(result.detections)
            held += not (result.detections or result.problem)
            for line in (*(each.evidence for each in result.detections), result.problem):
                if line:
                    print(f"  {line}")
        print(
            f"{part}: {held:.0f} of {len(folders)} held, {findings:.0f} findings, "
            f"{size / 1e6:.0f} MB at {size / 1e6 / seconds:.0f} MB per CPU second"
        )


if __name__ == "__main__":
    # An empty cache, so that everything is searched.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        main()
