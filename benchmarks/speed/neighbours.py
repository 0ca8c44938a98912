"""A trial's latency while another on the same parser floods, drips, or sends too much."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed import nuisances
from benchmarks.speed.nuisances import HOST, MODEL_HOST, RAW_PORT
from benchmarks.speed.programs import in_new_program
from benchmarks.speed.rows import Row, Samples, sized
from tests.lab.network import Network
from tightbox import Sandbox
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.witnesses import ResolverWitness
from tightbox.proxy.ca import Authority

# By kind: how many times slower the neighbour may get, and the nuisances.
KINDS = {
    "a flood": (1.35, ("requests", "handshakes", "packets")),
    "slow input": (1.6, ("heads", "bodies", "one-byte chunks", "one-byte frames")),
    "huge input": (2.0, ("uploads", "raw streams", "model calls")),
    "compressed input": (1.75, ("gzip", "gzip in gzip")),
}

_SECONDS_ALONE, _SECONDS_BESIDE, _MAX_NUISANCE = sized(1, 0.3), sized(3, 1), 60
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
    with network.running, ResolverWitness(network.addresses_of):
        network.start()
        network.serve_tcp(ALLOWED, RAW_PORT, _discard)
        for kind in KINDS:
            yield in_new_program(_beside_the_worst, task, kind, parsers=1)


def _beside_the_worst(task: Path, kind: str) -> Row:
    target, names = KINDS[kind]
    work = f"A neighbour's request beside {kind}"
    with Sandbox(task) as neighbour:
        _act(neighbour, "neighbour", _SECONDS_ALONE)
        rows = [Row(work, "ms", _beside(neighbour, task, name), target) for name in names]
    return max(rows, key=lambda row: row.ratio)


def _beside(neighbour: Sandbox, task: Path, name: str) -> Samples:
    with Sandbox(task) as hostile, ThreadPoolExecutor(1) as background:
        alone = _act(neighbour, "neighbour", _SECONDS_ALONE)
        acting = background.submit(_act, hostile, name, _MAX_NUISANCE)
        hostile.exec(["timeout", "30", "sh", "-c", "until [ -e /tmp/begun ]; do sleep 0.05; done"])
        beside = _act(neighbour, "neighbour", _SECONDS_BESIDE)
        hostile.exec(["touch", "/tmp/stop"])
        acting.result()
    return {name: beside, "alone": alone}


def _act(box: Sandbox, name: str, seconds: float) -> list[float]:
    source = Path(nuisances.__file__).read_text()
    result = box.exec(["python3", "-", name, str(seconds)], input=source, timeout=seconds + 120)
    if result.exit_code != 0:
        raise RuntimeError(f"{name} failed: {result.stderr}")
    return [float(line) for line in result.stdout.split()]


def _discard(connection: socket.socket) -> None:
    while connection.recv(nuisances.MIB):
        pass
