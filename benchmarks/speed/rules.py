"""Many rules, a ceiling over many rules, and many mocks, each beside a few."""

import json
import os
import statistics
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed.rows import Row, in_turns, sized
from benchmarks.speed.starting import until_true_has_run
from benchmarks.speed.trials import output_of
from tightbox import Sandbox
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Rule

_HOST = "api.allowed.test"


def among_many(folder: Path) -> Iterator[Row]:
    counts = {"10,000 rules": _judging(10_000), "10 rules": _judging(10)}
    yield Row("A decision", "µs", in_turns(9, counts), 2)

    sizes = sized((1000, 100), (100, 10))
    counts = {f"{n:,} rules": partial(_open_under_a_ceiling, folder, n) for n in sizes}
    yield Row("Opening under a ceiling, all on one host", "ms", in_turns(3, counts), 10)

    with ExitStack() as stack:
        counts = {f"{n:,} mocks": _mocked(stack, folder, n) for n in (sized(10_000, 500), 10)}
        yield Row("A request to the last mock of one host", "µs", in_turns(3, counts), 2)


def _judging(count: int) -> Callable[[], float]:
    paths = (PathPattern.parse("/v1/**"),)
    hosts = (HostPattern(f"host{n}.test", wildcard=bool(n % 2)) for n in range(count))
    policy = Policy(Rule(host, paths=paths) for host in hosts)
    request = Request("https", f"api.host{count - 1}.test", 443, "GET", "/v1/items")
    if policy.judge(request).denied:
        raise RuntimeError("the last rule did not match")
    return lambda: timeit.timeit(lambda: policy.judge(request), number=5000) / 5000 * 1e6


def _open_under_a_ceiling(folder: Path, count: int) -> float:
    """Each of the ceiling's rules covers one of the task's. All are new, so no result is reused."""
    prefix = os.urandom(4).hex()

    def write(name: str, ending: str) -> Path:
        paths = (f"/{prefix}/service{n}/{ending}" for n in range(count))
        allow = [{"host": _HOST, "methods": ["GET"], "paths": [path]} for path in paths]
        (folder / name).write_text(json.dumps({"version": 1, "network": {"allow": allow}}))
        return folder / name

    return until_true_has_run(write("task.yaml", "items/*"), policy=write("ceiling.yaml", "**"))


def _mocked(stack: ExitStack, folder: Path, count: int) -> Callable[[], float]:
    mocks = [{"host": _HOST, "path": f"/service{n}/*", "json": n} for n in range(count)]
    (task := folder / f"mocks-{count}.yaml").write_text(json.dumps({"version": 1, "mocks": mocks}))
    box = stack.enter_context(Sandbox(task))
    urls = f"https://{_HOST}/service{count - 1}/[1-50]"

    def take() -> float:
        words = output_of(box, ["curl", "-sSf", "-w", " %{time_total}\n", urls]).split()
        if set(words[::2]) != {str(count - 1)}:
            raise RuntimeError("another mock answered")
        return 1e6 * statistics.median(map(float, words[1::2]))

    return take
