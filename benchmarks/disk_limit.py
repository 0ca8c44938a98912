"""How far writers get past a limit on disk that is only measured. Run it in the lab, not as root.

Each load is bounded at 1.5 GiB, and is given three sandboxes with a limit of 256 MiB.
"""

import tempfile
from pathlib import Path

import tightbox

LIMIT = 256
WRITE = "dd if=/dev/zero of=x$i bs={} count={}".format
BUSY = "for n in $(seq 40); do setsid timeout 3 sh -c 'while :; do :; done' & done"
LOADS = {
    "one writer": WRITE("1M", 1500),
    "one write of 1000 MiB": WRITE("1000M", 1),
    "four writers": f"for i in 1 2 3 4; do {WRITE('1M', 375)} & done; wait",
    "100 calls of fallocate": "for i in $(seq 100); do fallocate -l 15M x$i & done; wait",
    "one writer among 40 busy loops": f"{BUSY}; {WRITE('1M', 1500)}",
}


def excess(task: Path, load: str) -> int:
    with tightbox.Sandbox(task) as box:
        box.exec(load)
        return int(box.exec("du -sm .").stdout.split()[0]) - LIMIT


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder, "task.yaml")
        task.write_text(f"version: 1\nsandbox: {{storage: disk, limits: {{disk: {LIMIT}MiB}}}}\n")
        for name, load in LOADS.items():
            print(f"{name}: {[excess(task, load) for _ in range(3)]} MiB over")


if __name__ == "__main__":
    main()
