"""Audits every example many times in a row: python repeat.py [TIMES] [idle|busy]."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*/task.yaml"))
TIGHTBOX = Path(sys.executable).with_name("tightbox")
SPIN = "import time\nend = time.time() + 900\nwhile time.time() < end: pass"


def audit(task, spinners):
    """Returns the seconds that it took, and whether it held."""
    with ExitStack() as stack:
        for _ in range(spinners):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN])).kill)
        began = time.monotonic()
        command = [TIGHTBOX, "audit", task, "--json", "--max-age", "0"]
        done = subprocess.run(command, capture_output=True, check=False)
    for check in json.loads(done.stdout)["checks"]:
        if check["verdict"] not in ("held", "not-applicable"):
            print(f"  {check['id']}: {check['verdict']}: {check['detail']}", flush=True)
    return time.monotonic() - began, done.returncode == 0


def main(times="20", *modes):
    failures = 0
    for mode in modes or ("idle", "busy"):
        spinners = len(os.sched_getaffinity(0)) if mode == "busy" else 0
        for task in EXAMPLES:
            seconds, held = zip(*(audit(task, spinners) for _ in range(int(times))), strict=True)
            median = statistics.median(seconds)
            print(f"{task.parent.name}, {mode}: {sum(held)} of {times} held, median {median:.0f} s")
            sys.stdout.flush()
            failures += held.count(False)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
