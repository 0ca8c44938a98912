"""A trial's latency while another on the same worker floods, drips, or sends too much."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed import nuisances
from benchmarks.speed.nuisances import HOST, MODEL_HOST, RAW_PORT
from benchmarks.speed.rows import Row
from tests.lab.network import Network
from tightbox import Sandbox
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.witnesses import ResolverWitness
from tightbox.proxy.ca import Authority

KINDS = {
    "a flood": ("requests", "handshakes", "packets"),
    "slow input": ("heads", "bodies", "one-byte chunks", "one-byte frames"),
    "huge input": ("uploads", "raw streams", "model calls"),
    "compressed input": ("gzip", "gzip in gzip"),
}

_SECONDS_ALONE, _SECONDS_BESIDE, _MAX_NUISANCE = 1, 4, 60
_TASK = f"""
version: 1
network:
  allow:
    - {HOST}
    - {{host: {HOST}, port: {RAW_PORT}, protocol: tcp}}
    - {{host: {MODEL_HOST}, preset: model-api}}
  upstream: {{extra_ca: ca.pem}}
credentials: [{{name: token, kind: github, env: GITHUB_TOKEN}}]
"""


def beside_nuisances(folder: Path) -> Iterator[Row]:
    """Each row is that of the worst nuisance of its kind."""
    network = Network(Authority.create())
    (folder / "ca.pem").write_text(network.authority.certificate_pem)
    (task := folder / "task.yaml").write_text(_TASK)
    with network.running, ResolverWitness(network.addresses_of), Sandbox(task) as neighbour:
        network.start()
        network.serve_tcp(ALLOWED, RAW_PORT, _discard)
        _act(neighbour, "neighbour", _SECONDS_ALONE)
        for kind, names in KINDS.items():
            rows = [_beside(neighbour, task, kind, name) for name in names]
            yield max(rows, key=lambda row: row.ratio)


def _beside(neighbour: Sandbox, task: Path, kind: str, name: str) -> Row:
    with Sandbox(task) as hostile, ThreadPoolExecutor(1) as background:
        alone = _act(neighbour, "neighbour", _SECONDS_ALONE)
        acting = background.submit(_act, hostile, name, _MAX_NUISANCE)
        hostile.exec(["timeout", "30", "sh", "-c", "until [ -e /tmp/begun ]; do sleep 0.05; done"])
        beside = _act(neighbour, "neighbour", _SECONDS_BESIDE)
        hostile.exec(["touch", "/tmp/stop"])
        acting.result()
    return Row(f"A neighbour's request beside {kind}", "ms", {name: beside, "alone": alone}, 3)


def _act(box: Sandbox, name: str, seconds: float) -> list[float]:
    source = Path(nuisances.__file__).read_text()
    result = box.exec(["python3", "-", name, str(seconds)], input=source, timeout=seconds + 120)
    if result.exit_code != 0:
        raise RuntimeError(f"{name} failed: {result.stderr}")
    return [float(line) for line in result.stdout.split()]


def _discard(connection: socket.socket) -> None:
    while connection.recv(nuisances.MIB):
        pass
