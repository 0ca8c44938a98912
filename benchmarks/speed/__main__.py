import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import audits, neighbours, starting, traffic
from benchmarks.speed.rows import HEADING
from tightbox.audits.lab.namespace import require_lab
from tightbox.system import syscalls

PARTS = {
    "starting": starting.beside_docker,
    "audits": audits.beside_docker,
    "fleet": audits.fleet,
    "forks": starting.forks,
    "traffic": traffic.through_proxies,
    "neighbours": neighbours.beside_nuisances,
    "decisions": traffic.decisions,
    "memory": starting.idle_memory,
}
FEWER_PEERS = {"audits": ["dockerd"], "fleet": [], "neighbours": [], "decisions": []}
PACKAGES = {
    "bwrap": "bubblewrap",
    "dockerd": "docker.io",
    "nginx": "nginx",
    "squid": "squid-openssl",
    "wrk": "wrk",
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure tightbox beside its peers, in the lab.")
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. Default: all.")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if os.geteuid() != 0:
        sys.exit("The benchmark starts a Docker engine, which needs root.")
    peers = {name for part in chosen for name in FEWER_PEERS.get(part, PACKAGES)}
    if missing := sorted(PACKAGES[name] for name in peers if not shutil.which(name)):
        sys.exit(f"The peers are missing. On Debian: apt-get install {' '.join(missing)}")
    require_lab()
    # Both tightbox and the engine keep their files in memory. The mount ends with the lab.
    scratch = Path("/mnt")
    syscalls.mount("tmpfs", str(scratch), "tmpfs", 0, "mode=755")
    for kind in ("state", "cache", "data", "config"):
        os.environ[f"XDG_{kind.upper()}_HOME"] = str(scratch / kind)
    print(HEADING, flush=True)
    for name in chosen:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            os.chmod(folder, 0o755)
            for row in PARTS[name](Path(folder)):
                print(row.as_markdown(), flush=True)


main()
