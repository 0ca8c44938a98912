"""A conversation with a model, of 1 MB and growing, which is sent whole at every turn."""

import itertools
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed import model_client
from benchmarks.speed.model_client import HOST
from benchmarks.speed.model_server import running_model
from benchmarks.speed.programs import in_new_program
from benchmarks.speed.rows import Row, Samples, in_turns, sized
from benchmarks.speed.trials import PLANTED, output_of, source_code
from tightbox import Sandbox

Run = Callable[[list[str]], str]

_CLIENT = Path(model_client.__file__).read_text()
# No two conversations have the same messages.
_SOURCE, _APART = 3_000_000, 40_001
_TASK = """
version: 1
sandbox:
  mounts: [{{source: files, target: {folder}/files}}]
network:
  allow: [{{preset: model-api, host: {host}}}]
  upstream: {{extra_ca: ca.pem}}
credentials: [{planted}]
"""
_ONCE_A_SECOND = (
    f"for _ in $(seq 120); do curl -sSf https://{HOST}/v1/models || exit; sleep 1; done"
)


def beside_direct(folder: Path) -> Iterator[Row]:
    def outside(argv: list[str]) -> str:
        env = os.environ | {"SSL_CERT_FILE": str(folder / "ca.pem")}
        return subprocess.check_output(argv, input=_CLIENT, env=env, text=True, timeout=300)

    def directly(clients: int, turns: int) -> list[float]:
        return _converse(folder, [outside] * clients, turns)

    def from_sandboxes(clients: int, turns: int) -> list[float]:
        with ExitStack() as stack:
            boxes = [stack.enter_context(Sandbox(task)) for _ in range(clients)]
            return _converse(folder, [partial(_inside, box) for box in boxes], turns)

    task, many = _write_task(folder), sized(32, 3)
    with running_model(folder):
        for work, clients, turns, rounds, target in (
            ("A growing 1 MB conversation, first byte", 1, sized(15, 5), 3, 3),
            (f"The same from {many} sandboxes", many, sized(8, 3), 2, 4),
        ):
            samples: Samples = {"tightbox": [], "direct": []}
            for _ in range(sized(rounds, 1)):
                samples["tightbox"] += from_sandboxes(clients, turns)
                samples["direct"] += directly(clients, turns)
            yield Row(work, "ms", samples, target)


def beside_a_quiet_trial(folder: Path) -> Iterator[Row]:
    task = _write_task(folder)
    with running_model(folder):
        samples = in_new_program(_with_and_without_a_neighbour, task, parsers=1)
    yield Row("A busy trial's call beside one request a second", "ms, mean", samples, 1.25)


def _with_and_without_a_neighbour(task: Path) -> Samples:
    def mean_call(*, has_neighbour: bool) -> float:
        with Sandbox(task) as busy, Sandbox(task) as quiet:
            asking = quiet.spawn(_ONCE_A_SECOND) if has_neighbour else None
            if asking:
                next(asking.output())
            times = _converse(task.parent, [partial(_inside, busy)], 200, seconds=sized(3, 1))
            if asking and asking.done:
                raise RuntimeError(f"the neighbour failed: {asking.wait().stderr}")
        return statistics.mean(times)

    takers = {
        "beside it": partial(mean_call, has_neighbour=True),
        "alone": partial(mean_call, has_neighbour=False),
    }
    return in_turns(3, takers, warm_up=0)


def _write_task(folder: Path) -> Path:
    (folder / "files").mkdir()
    (folder / "files/source").write_text(source_code(_SOURCE), "utf-8")
    (task := folder / "task.yaml").write_text(
        _TASK.format(folder=folder, host=HOST, planted=PLANTED)
    )
    return task


def _inside(box: Sandbox, argv: list[str]) -> str:
    return output_of(box, argv, input=_CLIENT, timeout=300)


def _converse(folder: Path, places: list[Run], turns: int, seconds: int = 60) -> list[float]:
    """From all places at once."""

    def one(number: int, run: Run) -> list[str]:
        arguments = folder / "files/source", number * _APART, turns, seconds, len(places)
        return run(["/usr/bin/python3", "-", *map(str, arguments)]).split()

    with ThreadPoolExecutor(len(places)) as pool:
        return [float(ms) for times in pool.map(one, itertools.count(), places) for ms in times]
