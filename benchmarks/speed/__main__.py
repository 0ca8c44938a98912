import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.speed import (
    audits,
    conversations,
    files,
    neighbours,
    rules,
    scanning,
    starting,
    traffic,
)
from benchmarks.speed.programs import in_new_program
from benchmarks.speed.rows import HEADING, SMALL, Row, show
from tightbox.audits.lab.namespace import require_lab
from tightbox.system import syscalls

# By name: what measures it, and the programs that it needs.
PARTS: dict[str, tuple[Callable[[Path], Iterator[Row]], list[str]]] = {
    "starting": (starting.beside_docker, ["dockerd", "bwrap"]),
    "image": (starting.from_an_image, ["dockerd"]),
    "audits": (audits.beside_docker, ["dockerd"]),
    "fleet": (audits.fleet, []),
    "forks": (starting.forks, []),
    "traffic": (traffic.through_proxies, ["nginx", "squid", "wrk", "curl"]),
    "conversations": (conversations.beside_direct, []),
    "scanner": (scanning.rates, []),
    "parsers": (scanning.two_parsers, ["curl"]),
    "busy": (conversations.beside_a_quiet_trial, ["curl"]),
    "neighbours": (neighbours.beside_nuisances, []),
    "fixtures": (files.fixtures, []),
    "recordings": (files.recordings, ["curl"]),
    "decisions": (rules.among_many, ["curl"]),
    "memory": (starting.idle_memory, []),
}
PACKAGES = {"bwrap": "bubblewrap", "dockerd": "docker.io", "squid": "squid-openssl"}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure tightbox beside its peers, in the lab.")
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--small", action="store_true", help="Only try the parts, on small inputs.")
    options = parser.parse_args()
    chosen = options.parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if os.geteuid() != 0:
        sys.exit("The benchmark mounts a tmpfs and starts a Docker engine, which needs root.")
    peers = {name for part in chosen for name in PARTS[part][1]}
    if missing := sorted(PACKAGES.get(name, name) for name in peers if not shutil.which(name)):
        sys.exit(f"The peers are missing. On Debian: apt-get install {' '.join(missing)}")
    require_lab()
    # Both tightbox and the engine keep their files in memory. The mount ends with the lab.
    scratch = Path("/mnt")
    syscalls.mount("tmpfs", str(scratch), "tmpfs", 0, "mode=755")
    for kind in ("state", "cache", "data", "config"):
        os.environ[f"XDG_{kind.upper()}_HOME"] = str(scratch / kind)
    if options.small:
        os.environ[SMALL] = "1"
    print(HEADING, flush=True)
    durations, failed = [], []
    for name in chosen:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            os.chmod(folder, 0o755)
            try:
                in_new_program(show, PARTS[name][0], Path(folder))
            except subprocess.CalledProcessError:
                failed.append(name)
        durations.append(f"{name} {time.monotonic() - began:.0f} s")
    print(f"\nTaken: {', '.join(durations)}.")
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


main()
