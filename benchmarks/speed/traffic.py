"""Requests, connections and transfers through the proxy, beside mitmdump, Squid and nothing."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed import peers
from benchmarks.speed.peers import HOST
from benchmarks.speed.rows import Row, in_turns, sized
from benchmarks.speed.trials import PLANTED, output_of
from tightbox import Sandbox

Run = Callable[[list[str]], str]

_SECONDS_OF_LOAD = sized(2, 1)
_MEBIBYTES = sized(200, 4)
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
    text = _TASK.format(files=files, host=HOST, plain=peers.PLAIN_PORT, credentials=PLANTED)
    (folder / "task.yaml").write_text(text)

    with_wrk = _copy_wrk(files)

    def outside(argv: list[str]) -> str:
        trust = os.environ | {"CURL_CA_BUNDLE": str(folder / "ca.pem")}
        return subprocess.run(argv, env=trust, capture_output=True, text=True, check=True).stdout

    def inside(argv: list[str]) -> str:
        return output_of(box, argv, env=with_wrk)

    def url(port: int) -> str:
        return f"{'http' if port == peers.PLAIN_PORT else 'https'}://{HOST}:{port}"

    def compare(measure: Callable[[Run, str], float], port: int, others: dict[str, int]):
        takers = {name: partial(measure, outside, url(other)) for name, other in others.items()}
        return in_turns(3, {"tightbox": partial(measure, inside, url(port)), **takers})

    def upload(run: Run, base: str) -> float:
        return _transfer(run, "upload", "-T", str(files / "large"), f"{base}/uploaded")

    def download(run: Run, base: str) -> float:
        return _transfer(run, "download", f"{base}/large")

    proxies = {"Squid": peers.SQUID_PORT, "mitmdump": peers.MITMDUMP_PORT, "direct": 443}
    streaming = {"mitmdump": peers.STREAMING_PORT, "direct": 443}
    closing = partial(_load, options=("-H", "Connection: close"))

    def closing_on_stock(run: Run, base: str) -> float:
        return closing(lambda argv: run([*peers.STOCK_OPENSSL, *argv]), base)

    stock = {"Squid": peers.STOCK_SQUID_PORT}
    plain = peers.PLAIN_PORT
    with peers.running_peers(folder), Sandbox(folder / "task.yaml") as box:
        for work, unit, measure, port, others, target in (
            ("HTTPS, keep-alive, 1 KiB", "requests/s", _load, 443, proxies, 0.35),
            ("New HTTPS connections", "a second", closing, 443, proxies, 0.6),
            ("The same, with OpenSSL's defaults", "a second", closing_on_stock, 443, stock, 0.6),
            (f"{_MEBIBYTES} MiB download", "MiB/s", download, 443, streaming, 1.0),
            (f"{_MEBIBYTES} MiB upload, 8 credentials", "MiB/s", upload, 443, streaming, 0.6),
            (
                f"{_MEBIBYTES} MiB under `protocol: tcp`",
                "MiB/s",
                download,
                plain,
                {"direct": plain},
                0.5,
            ),
        ):
            yield Row(work, unit, compare(measure, port, others), target, more_is_better=True)


def _copy_wrk(files: Path) -> dict[str, str]:
    """It need not be in /usr, which is all that a sandbox sees. Returns the variables to run it."""
    program = shutil.which("wrk") or "wrk"
    libraries = re.findall(r"=> (/\S+)", subprocess.check_output(["ldd", program], text=True))
    for path in (program, *libraries):
        if path == program or not path.startswith(("/usr/", "/lib")):
            shutil.copy(path, files)
    return {"PATH": f"{files}:/usr/bin:/bin", "LD_LIBRARY_PATH": str(files)}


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
