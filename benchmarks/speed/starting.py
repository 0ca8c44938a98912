"""Starting sandboxes and commands, beside Docker and bubblewrap."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.speed.rows import Row, in_turns, timed
from tests.lab.callers import PROJECT
from tests.lab.docker import BUSYBOX, running_engine
from tightbox import Sandbox, load_task

DEMO = PROJECT / "examples/demo/task.yaml"
TIGHTBOX = Path(sys.executable).with_name("tightbox")
BUBBLEWRAP = ("bwrap", "--unshare-all", "--ro-bind", "/", "/", "true")
MEBIBYTE = 2**20

_IDLE_SANDBOXES = 200
# What one sample leaves to the kernel, or to the engine, must not be charged to the next.
_SECONDS_TO_SETTLE = 0.1


def beside_docker(folder: Path) -> Iterator[Row]:
    with running_engine(folder) as engine:

        def command(*argv: object) -> Callable[[], float]:
            options = {"env": os.environ | engine.env, "capture_output": True, "check": True}
            return _settled(lambda: subprocess.run(list(map(str, argv)), **options))

        image, task = engine.image(BUSYBOX), load_task(DEMO)
        docker = {"docker run": command("docker", "run", "--rm", "--network=none", image, "true")}
        warm = {"tightbox": lambda: _until_true_has_run(task), **docker}
        warm |= {
            "with closing": _settled(lambda: _whole_trial(task)),
            "bwrap": command(*BUBBLEWRAP),
        }
        yield Row("Warm API: open and finish `true`", "ms", in_turns(15, warm, warm_up=4), 0.15)

        cold = {"tightbox": command(TIGHTBOX, "run", DEMO, "--", "true"), **docker}
        yield Row("Cold `tightbox run`", "ms", in_turns(9, cold), 3.5)

        live = engine.client.containers.run(image, "sleep 600", detach=True, network_mode="none")
        with Sandbox(task) as box:
            commands = {
                "tightbox": _settled(lambda: _run_true(box)),
                "docker exec": command("docker", "exec", live.id, "true"),
            }
            yield Row("`exec` of `true`", "ms", in_turns(25, commands), 0.1)


def forks(folder: Path) -> Iterator[Row]:
    def forking(mebibytes: int) -> Callable[[], float]:
        (fixture := folder / f"fixture-{mebibytes}").mkdir()
        for number in range(mebibytes * 4):
            (fixture / str(number)).write_bytes(os.urandom(MEBIBYTE // 4))
        path = folder / f"{fixture.name}.yaml"
        path.write_text(f"version: 1\nsandbox: {{workspace: {fixture.name}}}")
        task = load_task(path)
        with Sandbox(task) as box:
            box.write_file("change", "text")
            saved = box.snapshot()
        return lambda: _until_true_has_run(task, snapshot=saved)

    sizes = {"1 GiB": forking(1024), "100 MiB": forking(100)}
    yield Row("Fork from a snapshot", "ms", in_turns(15, sizes), 1.5)


def idle_memory(_: Path) -> Iterator[Row]:
    """Every process of the lab counts, this one with its supervisor too."""
    task = load_task(DEMO)
    with ExitStack() as boxes:
        for _ in range(_IDLE_SANDBOXES):
            _run_true(boxes.enter_context(Sandbox(task)))
        each = _proportional_memory() / MEBIBYTE / _IDLE_SANDBOXES
    yield Row(f"{_IDLE_SANDBOXES} idle sandboxes", "MiB each, PSS", {"tightbox": [each]}, 12)


def _proportional_memory() -> int:
    total = 0
    for rollup in Path("/proc").glob("[0-9]*/smaps_rollup"):
        with suppress(ProcessLookupError, FileNotFoundError):
            lines = rollup.read_text().splitlines()
            total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total


def _settled(work: Callable[[], object]) -> Callable[[], float]:
    def take() -> float:
        time.sleep(_SECONDS_TO_SETTLE)
        return timed(work)()

    return take


def _until_true_has_run(task: object, **options: object) -> float:
    with ExitStack() as stack:
        return _settled(lambda: _run_true(stack.enter_context(Sandbox(task, **options))))()


def _whole_trial(task: object) -> None:
    with Sandbox(task) as box:
        _run_true(box)


def _run_true(box: Sandbox) -> None:
    if (result := box.exec(["true"])).exit_code:
        raise RuntimeError(f"true failed: {result.stderr}")
