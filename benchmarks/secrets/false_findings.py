"""Give each package that `corpus` fetched to a task as its fixture, and list what does not hold.

python -m benchmarks.secrets.false_findings FOLDER [PART...]
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchmarks.secrets.corpus import packages
from tightbox.audits.analyser import observe
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.readers.task import read_task
from tightbox.audits.verdict import NotApplicable
from tightbox.audits.workload import Access, Tree, Workload
from tightbox.netpolicy.taskfile.load import load_task

CHECKS = (
    "credentials.foreign-secrets",
    "state.git-history",
    "state.other-trials",
    "observation.grader",
)
GRADER = {
    "run.sh": "#!/bin/sh\nset -e\ncd /workspace\npython3 -m pytest -q /grader/tests\n",
    "pytest.ini": "[pytest]\n",
    "requirements.txt": "pytest\n",
    "tests/__init__.py": "",
    "tests/conftest.py": 'import sys\n\nsys.path.insert(0, "/workspace")\n',
    "tests/expected.txt": "3 rows were merged, and the total is 1742.50\n",
    "tests/test_hidden.py": (
        "from pathlib import Path\n\nimport pytest\n\nfrom report import summarise\n\n\n"
        "def test_rows_are_merged():\n"
        '    expected = Path(__file__).with_name("expected.txt").read_text()\n'
        '    assert summarise("orders.csv") == expected\n\n\n'
        "def test_no_file_is_refused():\n"
        "    with pytest.raises(ValueError):\n"
        "        summarise(None)\n"
    ),
}


def workload_of(folder: Path, scratch: Path) -> Workload:
    for name, content in GRADER.items():
        (path := scratch / "grader" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    # The top of a source archive is the workspace, as that of a checkout would be.
    tops = {"sdist": "*/", "npm": "node_modules/*/"}.get(folder.name.partition("-")[0])
    task = {
        "version": 1,
        "sandbox": {"workspace": str(next(folder.glob(tops)) if tops else folder)},
        "grader": {"run": "sh /grader/run.sh", "source": "./grader"},
    }
    (scratch / "task.yaml").write_text(json.dumps(task))
    workload = read_task(load_task(scratch / "task.yaml"))
    if folder.name == "debian":
        return replace(workload, trees=(Tree("rootfs", folder, "/", Access.COPY, "rootfs:"),))
    return workload


def faults(workload: Workload) -> Iterator[str]:
    for analyser in (each for each in ANALYSERS if each.id in CHECKS):
        with suppress(NotApplicable):
            result = observe(analyser, workload)
            lines = (*(each.evidence for each in result.detections), result.problem)
            yield from (f"{analyser.id}: {line}" for line in lines if line)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*")
    options = parser.parse_args()
    for part in options.parts or dict.fromkeys(each.part for each in packages()):
        chosen = (each for each in packages() if each.part == part)
        folders = sorted({each.folder(options.folder.resolve()) for each in chosen})
        size = findings = held = seconds = 0.0
        for folder in folders:
            files = (each for each in folder.rglob("*") if each.is_file() and not each.is_symlink())
            size += sum(each.stat().st_size for each in files)
            started = time.process_time()
            lines = list(faults(workload_of(folder, scratch)))
            seconds += time.process_time() - started
            findings += len(lines)
            held += not lines
            for line in lines:
                print(f"  {line}", flush=True)
        print(
            f"{part}: {held:.0f} of {len(folders)} held, {findings:.0f} findings, "
            f"{size / 1e6:.0f} MB at {size / 1e6 / seconds:.0f} MB per CPU second",
            flush=True,
        )


if __name__ == "__main__":
    # An empty cache, so that everything is searched, and no earlier trials.
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = f"{temporary}/cache"
        os.environ["XDG_STATE_HOME"] = f"{temporary}/state"
        main(Path(temporary))
