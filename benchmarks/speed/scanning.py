"""The scanner on text that it has not seen: by itself, and in one parser or two."""

import base64
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.speed.model_client import HOST, TURN, body_of, turn
from benchmarks.speed.model_server import running_model
from benchmarks.speed.programs import in_new_program
from benchmarks.speed.rows import Row, in_turns, sized, timed
from benchmarks.speed.trials import KINDS, PLANTED, output_of, source_code
from tightbox import Sandbox
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.scanner.scanner import Scanner

_MEGABYTE, _CHUNK = 10**6, 64 * 1024
# Patterns are compiled only after some use.
_ROUNDS, _WARM_UP = 5, 2
_TASK = f"""
version: 1
sandbox:
  mounts: [{{source: files, target: /files}}]
network:
  allow: [{HOST}]
  upstream: {{extra_ca: ca.pem}}
credentials: [{PLANTED}]
"""


def rates(_: Path) -> Iterator[Row]:
    specs = (CredentialSpec(f"c{n}", CredentialKind(kind)) for n, kind in enumerate(KINDS))
    scanner = Scanner(map(mint, specs))

    def scan(data: bytes) -> None:
        stream = scanner.stream()
        passed = sum(len(stream.feed(data[at : at + _CHUNK])) for at in range(0, len(data), _CHUNK))
        if passed + len(stream.finish()) != len(data):
            raise RuntimeError(f"the scanner refused it: {stream.findings or stream.unreadable}")

    source = source_code((_ROUNDS + _WARM_UP) * _MEGABYTE)
    calls = [_as_call(source[at : at + _MEGABYTE]) for at in range(0, len(source), _MEGABYTE)]
    for work, inputs, target in (
        ("Scanning new source code in JSON", calls, 0.1),
        ("Scanning new base64", (_base64(_MEGABYTE) for _ in calls), 0.05),
    ):
        takers = {
            "tightbox": _rate(scan, inputs),
            "`json.loads` of source": _rate(json.loads, calls),
        }
        yield Row(work, "MB/s", in_turns(_ROUNDS, takers, _WARM_UP), target, more_is_better=True)


def two_parsers(folder: Path) -> Iterator[Row]:
    (files := folder / "files").mkdir()
    (files / "first").write_bytes(_base64(2 * _MEGABYTE))
    (files / "large").write_bytes(_base64(sized(32, 2) * _MEGABYTE))
    (task := folder / "task.yaml").write_text(_TASK)
    with running_model(folder):
        for version in ("1.1", "2"):
            takers = {
                name: partial(in_new_program, _upload_from_two_trials, task, version, parsers=count)
                for name, count in {"two parsers": 2, "one": 1}.items()
            }
            work = f"Two trials uploading base64 over HTTP/{version}"
            yield Row(work, "MB/s", in_turns(3, takers, warm_up=0), 1.5, more_is_better=True)


def _upload_from_two_trials(task: Path, version: str) -> float:
    def upload(name: str, box: Sandbox) -> int:
        options = (f"--http{version}", "-H", "Expect:", "-T", f"/files/{name}")
        command = ["curl", "-sSf", *options, f"https://{HOST}/"]
        return json.loads(output_of(box, command, timeout=120).removeprefix("data:"))["received"]

    with Sandbox(task) as one, Sandbox(task) as other, ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(upload, "first"), (one, other)))
        sizes: list[int] = []
        taken = timed(lambda: sizes.extend(pool.map(partial(upload, "large"), (one, other))))()
    return sum(sizes) / _MEGABYTE / (taken / 1000)


def _as_call(source: str) -> bytes:
    return body_of([turn(at, source[at : at + TURN]) for at in range(0, len(source), TURN)])


def _base64(length: int) -> bytes:
    return base64.b64encode(os.urandom(length * 3 // 4))


def _rate(work: Callable[[bytes], object], inputs: Iterable[bytes]) -> Callable[[], float]:
    """Each sample takes the next input, and counts processor time."""
    left = iter(inputs)

    def take() -> float:
        data = next(left)
        began = time.process_time()
        work(data)
        return len(data) / _MEGABYTE / (time.process_time() - began)

    return take
