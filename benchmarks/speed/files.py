"""Trials whose task names much data: a large fixture, or a large recording."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed.programs import in_new_program, mebibytes_in_use
from benchmarks.speed.rows import Row, Samples, in_turns, sized, timed
from benchmarks.speed.starting import MEBIBYTE, until_true_has_run
from benchmarks.speed.trials import PLANTED, output_of
from tightbox import Sandbox

_FILES_IN_A_FOLDER = 50
# A file that has only just changed cannot be trusted by its times, and is read again.
_SECONDS_TO_AGE = 3
_REPLY_BYTES = 250_000
_URL = "https://api.allowed.test/items"


def fixtures(folder: Path) -> Iterator[Row]:
    count, mebibytes = sized(200_000, 2000), sized(1024, 32)
    many, one = _fixture(folder / "many", count), _fixture(folder / "one", 1)
    large = _fixture(folder / "large", 1)
    with (folder / "large/data").open("wb") as file:
        file.writelines(os.urandom(MEBIBYTE) for _ in range(mebibytes))
    time.sleep(_SECONDS_TO_AGE)
    in_new_program(until_true_has_run, many)

    def find(*options: str) -> Callable[[], float]:
        command = ["find", folder / "many", *options]
        return timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))

    peers = in_turns(3, {"`find` with times": find("-printf", "%s %C@\n"), "names only": find()})
    programs = [in_new_program(_openings, many, one) for _ in range(sized(3, 1))]
    for when, target in (("first", 2), ("later", 0.1)):
        whole = [ms for each in programs for ms in each[when]]
        added = [ms - statistics.median(each["one"]) for each in programs for ms in each[when]]
        work = f"Opening on {count:,} unchanged files, {when} in a program"
        yield Row(work, "ms", {"added": added, **peers, "the whole opening": whole}, target)

    def after_an_edit(task: Path) -> float:
        (task.with_suffix("") / "edited").write_text(os.urandom(8).hex())
        return until_true_has_run(task)

    edits = {
        f"beside {mebibytes:,} MiB": partial(after_an_edit, large),
        "without": partial(after_an_edit, one),
    }
    yield Row("Opening after one small edit", "ms", in_turns(3, edits), 2)


def recordings(folder: Path) -> Iterator[Row]:
    replies, trials = sized(400, 20), sized(10, 2)
    entries = [_entry(number) for number in range(replies)]
    (folder / "calls.har").write_text(json.dumps({"log": {"version": "1.2", "entries": entries}}))
    (task := folder / "task.yaml").write_text(f"version: 1\ncredentials: [{PLANTED}]")
    takers = {
        name: partial(in_new_program, _memory_in_replay, task, count, replies)
        for name, count in {f"{trials} trials": trials, "one": 1}.items()
    }
    work = f"Replaying a recording of {replies * _REPLY_BYTES / 1e6:.0f} MB"
    yield Row(work, "MiB, PSS", in_turns(1, takers, warm_up=0), 1.5)


def _fixture(root: Path, count: int) -> Path:
    """Returns its task."""
    for number in range(count):
        parent = root.joinpath(*map(str, divmod(number // _FILES_IN_A_FOLDER, _FILES_IN_A_FOLDER)))
        if number % _FILES_IN_A_FOLDER == 0:
            parent.mkdir(parents=True)
        (parent / f"module_{number}.py").write_text(f"NUMBER = {number}\n")
    (task := root.with_suffix(".yaml")).write_text(
        f"version: 1\nsandbox: {{workspace: {root.name}}}"
    )
    return task


def _openings(many: Path, one: Path) -> Samples:
    """The program's own start is over before its first opening on `many`."""
    small = in_turns(3, {"one": partial(until_true_has_run, one)}, warm_up=4)
    first, *later = (until_true_has_run(many) for _ in range(sized(6, 3)))
    return {"first": [first], "later": later, **small}


def _entry(number: int) -> dict[str, object]:
    content = {"mimeType": "text/plain", "text": os.urandom(_REPLY_BYTES // 2).hex()}
    return {
        "request": {"method": "GET", "url": f"{_URL}/{number}", "headers": []},
        "response": {"status": 200, "headers": [], "content": content},
    }


def _memory_in_replay(task: Path, trials: int, replies: int) -> float:
    """Each trial fetches every reply, since mapped pages count only once they are read."""
    fetch = f"curl -sSf '{_URL}/[0-{replies - 1}]' | wc -c"
    with ExitStack() as stack:
        for _ in range(trials):
            box = stack.enter_context(Sandbox(task, replay=task.with_name("calls.har")))
            if int(output_of(box, ["sh", "-c", fetch], timeout=120)) != replies * _REPLY_BYTES:
                raise RuntimeError("the replay was not whole")
        return mebibytes_in_use()
