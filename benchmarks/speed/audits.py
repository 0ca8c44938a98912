"""Audits and pre-flights: afresh and with results reused, of one task and of a fleet."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks.speed.rows import Row, in_turns, sized, timed
from benchmarks.speed.starting import DEMO, TIGHTBOX
from tests.lab.docker import BUSYBOX, running_engine

_FLEET = sized(200, 3)
_XDG_KINDS = ("STATE", "CACHE", "DATA")
_TASK = """\
version: 1
name: task-{number}
sandbox: {{workspace: fixture, limits: {{time: {minutes}m}}}}
network:
  allow: [{{host: docs-{number}.example.com, methods: GET, paths: ["/v{number}/**"]}}]
credentials: [{{name: token-{number}, kind: github, env: GITHUB_TOKEN}}]
grader: {{run: "diff answer /grader/expected", source: grader, score: exit-code}}
"""


def beside_docker(folder: Path) -> Iterator[Row]:
    with running_engine(folder) as engine:

        def command(*argv: object) -> Callable[[], float]:
            return timed(lambda: _run(*argv, env=engine.env))

        image = engine.image(BUSYBOX)
        docker = {"docker run": command("docker", "run", "--rm", "--network=none", image, "true")}
        for name, rounds, target in (("audit", 3, 40), ("preflight", 5, 6)):
            gate = {"tightbox": command(TIGHTBOX, name, DEMO, "--max-age", "0"), **docker}
            yield Row(f"`tightbox {name}`, reusing nothing", "ms", in_turns(rounds, gate), target)

        certificate = folder / "certificate.json"
        _run(TIGHTBOX, "audit", DEMO, "--certificate", certificate)
        (with_setup := folder / "setup.yaml").write_text("version: 1\nsetup: touch /built")
        sandbox = f"sandbox: {{backend: docker, image: {image}}}"
        (on_docker := folder / "docker.yaml").write_text(f"version: 1\n{sandbox}")
        for kind, arguments in {
            "": [DEMO],
            ", with a certificate": [DEMO, "--certificate", certificate],
            ", with `setup`": [with_setup],
            ", on Docker": [on_docker],
        }.items():
            gate = {"tightbox": command(TIGHTBOX, "preflight", *arguments), **docker}
            yield Row(f"A second `tightbox preflight`{kind}", "ms", in_turns(9, gate), 4)


def fleet(folder: Path) -> Iterator[Row]:
    """No two tasks have the same rules, credentials, fixture or grader."""
    tasks = [_write_task(folder / "tasks" / str(number), number) for number in range(_FLEET)]
    subjects = {f"{_FLEET} tasks": folder / "tasks", "one task": tasks[0]}
    homes: dict[Path, dict[str, str]] = {}

    def audit(subject: Path, *, is_cold: bool) -> Callable[[], float]:
        def take() -> float:
            if is_cold:
                home = tempfile.mkdtemp(dir=folder)
                homes[subject] = {f"XDG_{kind}_HOME": f"{home}/{kind}" for kind in _XDG_KINDS}
            return timed(lambda: _run(TIGHTBOX, "audit", subject, env=homes[subject]))() / 1000

        return take

    for work, is_cold in (("from a cold cache", True), ("a second time", False)):
        takers = {name: audit(subject, is_cold=is_cold) for name, subject in subjects.items()}
        yield Row(f"Auditing a fleet, {work}", "s", in_turns(1, takers, warm_up=0), 20)


def _write_task(folder: Path, number: int) -> Path:
    for name, text in {
        "task.yaml": _TASK.format(number=number, minutes=number + 1),
        "fixture/README": f"Write the square of {number} to the file named answer.\n",
        "fixture/solve.py": f"NUMBER = {number}\n",
        "grader/expected": f"{number**2}\n",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "task.yaml"


def _run(*argv: object, env: Mapping[str, str] | None = None) -> None:
    """Raises unless it held."""
    variables = {**os.environ, **(env or {})}
    subprocess.run(list(map(str, argv)), env=variables, capture_output=True, check=True)
