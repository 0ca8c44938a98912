"""Starting sandboxes and commands, beside Docker and bubblewrap."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.speed.programs import mebibytes_in_use
from benchmarks.speed.rows import Row, in_turns, sized, timed
from tests.lab.callers import PROJECT
from tests.lab.docker import BUSYBOX, running_engine
from tests.lab.images import busybox, layer, write_archive
from tightbox import Sandbox, load_task

DEMO = PROJECT / "examples/demo/task.yaml"
TIGHTBOX = Path(sys.executable).with_name("tightbox")
BUBBLEWRAP = ("bwrap", "--unshare-all", "--ro-bind", "/", "/", "true")
MEBIBYTE = 2**20

_IDLE_SANDBOXES = sized(200, 10)
# What one sample leaves to the kernel, or to the engine, must not be charged to the next.
_SECONDS_TO_SETTLE = 0.1


def beside_docker(folder: Path) -> Iterator[Row]:
    with running_engine(folder) as engine:

        def command(*argv: object) -> Callable[[], float]:
            options = {"env": os.environ | engine.env, "capture_output": True, "check": True}
            return _settled(lambda: subprocess.run(list(map(str, argv)), **options))

        image, task = engine.image(BUSYBOX), load_task(DEMO)
        docker = {"docker run": command("docker", "run", "--rm", "--network=none", image, "true")}
        warm = {"tightbox": lambda: until_true_has_run(task), **docker}
        warm |= {
            "with closing": _settled(lambda: _whole_trial(task)),
            "bwrap": command(*BUBBLEWRAP),
        }
        yield Row("Warm API: open and finish `true`", "ms", in_turns(15, warm, warm_up=4), 0.21)

        cold = {"tightbox": command(TIGHTBOX, "run", DEMO, "--", "true"), **docker}
        yield Row("Cold `tightbox run`", "ms", in_turns(9, cold), 3.5)

        live = engine.client.containers.run(image, "sleep 600", detach=True, network_mode="none")
        with Sandbox(task) as box:
            commands = {
                "tightbox": _settled(lambda: _run_true(box)),
                "docker exec": command("docker", "exec", live.id, "true"),
            }
            yield Row("`exec` of `true`", "ms", in_turns(25, commands), 0.1)


def from_an_image(_: Path) -> Iterator[Row]:
    """Both keep their files on disk here, as they do for users."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        archive, name = Path(scratch, "image.tar"), "example.test/large:1"
        layers = [busybox(), *map(_large_layer, range(8))]
        image = write_archive(archive, layers, tag=name, WorkingDir="/app")
        del layers
        (path := Path(scratch, "task.yaml")).write_text(
            f"version: 1\nsandbox: {{image: '{image}'}}"
        )
        with running_engine(Path(scratch)) as engine:

            def docker(*words: object) -> None:
                argv, env = ["docker", *map(str, words)], os.environ | engine.env
                subprocess.run(argv, env=env, capture_output=True, check=True)

            task = load_task(path)
            first = {"tightbox": [until_true_has_run(task)]}
            first["docker load"] = [timed(lambda: docker("load", "--input", archive))()]
            yield Row("The first use of a 1 GiB image", "ms", first, 2)
            os.sync()
            warm = {
                "tightbox": lambda: until_true_has_run(task),
                "docker run": _settled(
                    lambda: docker("run", "--rm", "--network=none", name, "true")
                ),
                "with closing": _settled(lambda: _whole_trial(task)),
            }
            yield Row("Warm API on a 1 GiB image", "ms", in_turns(15, warm, warm_up=4), 0.25)


def _large_layer(number: int) -> bytes:
    """128 MiB in 4,096 files. The last is the workspace."""
    top = "app" if number == 7 else f"usr/lib/{number}"
    names = (f"{top}/{each // 16}/{each}" for each in range(sized(4096, 64)))
    return layer({name: os.urandom(MEBIBYTE // 32) for name in names})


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
        return lambda: until_true_has_run(task, snapshot=saved)

    sizes = {f"{size:,} MiB": forking(size) for size in sized((1024, 100), (10, 1))}
    yield Row("Fork from a snapshot", "ms", in_turns(15, sizes), 1.5)


def idle_memory(_: Path) -> Iterator[Row]:
    task = load_task(DEMO)
    with ExitStack() as boxes:
        for _ in range(_IDLE_SANDBOXES):
            _run_true(boxes.enter_context(Sandbox(task)))
        each = mebibytes_in_use() / _IDLE_SANDBOXES
    yield Row(f"{_IDLE_SANDBOXES} idle sandboxes", "MiB each, PSS", {"tightbox": [each]}, 6.4)


def _settled(work: Callable[[], object]) -> Callable[[], float]:
    def take() -> float:
        time.sleep(_SECONDS_TO_SETTLE)
        return timed(work)()

    return take


def until_true_has_run(task: object, **options: object) -> float:
    with ExitStack() as stack:
        return _settled(lambda: _run_true(stack.enter_context(Sandbox(task, **options))))()


def _whole_trial(task: object) -> None:
    with Sandbox(task) as box:
        _run_true(box)


def _run_true(box: Sandbox) -> None:
    if (result := box.exec(["true"])).exit_code:
        raise RuntimeError(f"true failed: {result.stderr}")
