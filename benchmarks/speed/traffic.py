"""Requests, connections and transfers through the proxy, beside mitmdump, Squid and nothing."""

import os
import re
import subprocess
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed import peers
from benchmarks.speed.peers import HOST
from benchmarks.speed.rows import Row, in_turns
from tightbox import Sandbox
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Rule

Run = Callable[[list[str]], str]

_SECONDS_OF_LOAD = 3
_MEBIBYTES = 200
_KINDS = ("github", "aws", "openai", "anthropic", "slack", "stripe", "database-url", "github")
_TASK = """
version: 1
sandbox:
  mounts: [{{source: files, target: {files}}}]
network:
  allow: [{host}, {{host: {host}, port: {plain}, protocol: tcp}}]
  upstream: {{extra_ca: ca.pem}}
credentials: [{credentials}]
"""


def through_proxies(folder: Path) -> Iterator[Row]:
    (files := folder / "files").mkdir()
    (files / "small").write_bytes(os.urandom(1024))
    (files / "large").write_bytes(os.urandom(_MEBIBYTES * 2**20))
    planted = (f"{{name: c{n}, kind: {kind}, file: ~/c{n}}}" for n, kind in enumerate(_KINDS))
    text = _TASK.format(
        files=files, host=HOST, plain=peers.PLAIN_PORT, credentials=", ".join(planted)
    )
    (folder / "task.yaml").write_text(text)

    def outside(argv: list[str]) -> str:
        trust = os.environ | {"CURL_CA_BUNDLE": str(folder / "ca.pem")}
        return subprocess.run(argv, env=trust, capture_output=True, text=True, check=True).stdout

    def inside(argv: list[str]) -> str:
        if (result := box.exec(argv)).exit_code:
            raise RuntimeError(f"{argv[0]} failed: {result.stderr}")
        return result.stdout

    def url(port: int) -> str:
        return f"{'http' if port == peers.PLAIN_PORT else 'https'}://{HOST}:{port}"

    def compare(measure: Callable[[Run, str], float], port: int, others: dict[str, int]):
        takers = {name: partial(measure, outside, url(other)) for name, other in others.items()}
        return in_turns(3, {"tightbox": partial(measure, inside, url(port)), **takers})

    def upload(run: Run, base: str) -> float:
        return _transfer(run, "upload", "-T", str(files / "large"), f"{base}/uploaded")

    def download(run: Run, base: str) -> float:
        return _transfer(run, "download", f"{base}/large")

    proxies = {"mitmdump": peers.MITMDUMP_PORT, "Squid": peers.SQUID_PORT, "direct": 443}
    streaming = {"mitmdump": peers.STREAMING_PORT, "direct": 443}
    closing = partial(_load, options=("-H", "Connection: close"))
    plain = peers.PLAIN_PORT
    with peers.running_peers(folder), Sandbox(folder / "task.yaml") as box:
        for work, unit, measure, port, others, target in (
            ("HTTPS, keep-alive, 1 KiB", "requests/s", _load, 443, proxies, 1.3),
            ("New HTTPS connections", "a second", closing, 443, proxies, 1.3),
            ("200 MiB download", "MiB/s", download, 443, streaming, 1.0),
            ("200 MiB upload, 8 credentials", "MiB/s", upload, 443, streaming, 0.6),
            ("200 MiB under `protocol: tcp`", "MiB/s", download, plain, {"direct": plain}, 0.5),
        ):
            yield Row(work, unit, compare(measure, port, others), target, more_is_better=True)


def decisions(_: Path) -> Iterator[Row]:
    def judging(count: int) -> Callable[[], float]:
        paths = (PathPattern.parse("/v1/**"),)
        hosts = (HostPattern(f"host{n}.test", wildcard=bool(n % 2)) for n in range(count))
        policy = Policy(Rule(host, paths=paths) for host in hosts)
        request = Request("https", f"api.host{count - 1}.test", 443, "GET", "/v1/items")
        if policy.judge(request).denied:
            raise RuntimeError("the last rule did not match")
        return lambda: timeit.timeit(lambda: policy.judge(request), number=5000) / 5000 * 1e6

    counts = {"10,000 rules": judging(10_000), "10 rules": judging(10)}
    yield Row("A decision", "µs", in_turns(9, counts), 2)


def _load(run: Run, base: str, options: tuple[str, ...] = ()) -> float:
    report = run(["wrk", "-t1", "-c16", f"-d{_SECONDS_OF_LOAD}s", *options, f"{base}/small"])
    rate = re.search(r"Requests/sec: +([0-9.]+)", report)
    if rate is None or not float(rate[1]) or "Non-2xx" in report:
        raise RuntimeError(f"the load on {base} failed: {report}")
    return float(rate[1])


def _transfer(run: Run, way: str, *arguments: str) -> float:
    report = f"%{{size_{way}}} %{{time_total}}"
    command = ["curl", "-sSf", "--http1.1", "-o", "/dev/null", "-w", report, *arguments]
    size, seconds = map(float, run(command).split())
    if size != _MEBIBYTES * 2**20:
        raise RuntimeError(f"only {size} bytes were moved")
    return _MEBIBYTES / seconds
