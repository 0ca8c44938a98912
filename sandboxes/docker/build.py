"""Finds a task's image in the engine, or has the engine build it.

A build is its author's code, and no proxy sees it. A task file's has no network. One with a recipe
comes from Docker's own formats, and has the network that `docker build` would give it.
"""

import re
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from docker.types import CancellableStream
from urllib3.exceptions import ProtocolError

from tightbox.evidence.text import printable
from tightbox.netpolicy.task import Recipe, Task
from tightbox.sandboxes.docker.client import DockerClient, connect, failing_as
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.trees import list_files, version_of

_FLAGS = re.IGNORECASE | re.MULTILINE
_FROM = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*(\S+)(?:\s+AS\s+(\S+))?", _FLAGS)
_ARG = re.compile(r"^\s*ARG\s+(\w+)(?:=(\S*))?", _FLAGS)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^${}]*))?\})")
_BUILDKIT = re.compile(
    r"^\s*(?:RUN\s+--|(?:RUN|COPY)\s+<<|(?:COPY|ADD)(?:\s+--\S+)*?\s+--(?:chmod|link)"
    # Further along a line, << is a heredoc only if a later line ends it.
    r"|RUN\s.*?<<-?[\"']?(\w+)[\"']?(?=(?s:.*)^\s*\1$))",
    _FLAGS,
)
_ELSEWHERE = "run docker build yourself and name the image."


def image_for(
    task: Task, left_out: Collection[Path], given_up: Future[None] | None = None
) -> dict[str, Any]:
    """As the engine describes it. Blocks. A build is broken off once `given_up` is done."""
    engine, config = connect(), task.sandbox
    if not config.build:
        return _require(engine, str(config.image))[0]
    if task.ceiling:
        raise SandboxError(
            f"{task.path}: a Dockerfile can make the engine fetch from anywhere, so under a "
            "ceiling sandbox.build is refused. Build the image, and name it in sandbox.image."
        )
    if shown := next((each for each in left_out if each.is_relative_to(config.build)), None):
        raise SandboxError(f"sandbox.build holds {shown}, which no sandbox may see. Move one.")
    return _require(engine, _built(engine, config.build, config.recipe, given_up or Future()))[0]


def bases_of(instructions: str, recipe: Recipe | None) -> Iterator[str]:
    """The images that `FROM` names. With no recipe, not those that depend on a variable."""
    first, given = _FROM.search(instructions), dict(recipe.args if recipe else ())
    values: dict[str, str] = {}

    def filled(text: str) -> str:
        return _VARIABLE.sub(lambda use: values.get(use[1] or use[2]) or use[3] or use[0], text)

    for name, default in _ARG.findall(instructions[: first.start() if first else 0]):
        values[name] = given.get(name, filled(default.strip("\"'")))
    stages = {"scratch"}
    for written, stage in _FROM.findall(instructions):
        base = filled(written).strip("\"'") if recipe else written
        if base.lower() not in stages and "$" not in base:
            yield base
        stages.add(stage.lower())
        if recipe and recipe.target and recipe.target.lower() in stages:
            return


def _require(engine: DockerClient, *names: str) -> list[dict[str, Any]]:
    found = {name: engine.find_image(name) or {} for name in names}
    if missing := [name for name, image in found.items() if not image]:
        raise SandboxError(
            f"The Docker engine has no image {', '.join(missing)}, and tightbox pulls none. Run: "
            + " && ".join(f"docker pull {name}" for name in missing)
        )
    return [found[name] for name in names]


def _built(engine: DockerClient, folder: Path, own: Recipe | None, given_up: Future[None]) -> str:
    recipe = own or Recipe(is_offline=True)
    text = (folder / recipe.dockerfile).read_text("utf-8-sig", errors="replace")
    instructions = re.sub(r"\\[ \t]*\n\s*", " ", re.sub(r"(?m)^\s*#.*\n", "", text))
    failure = f"{folder / recipe.dockerfile} could not be built"
    # Before the bases are read: a heredoc may hold Python's "from".
    if found := _BUILDKIT.search(instructions):
        words = printable(found[0].strip())
        raise SandboxError(f'{failure}: "{words}" needs BuildKit. Rewrite it, or {_ELSEWHERE}')
    bases = [each["Id"] for each in _require(engine, *bases_of(instructions, own))]
    bases += [repr(own)] * bool(own)
    name = f"tightbox-build:{version_of(folder, bases, list_files(folder))}"
    if engine.find_image(name):
        return name
    with failing_as(failure):
        steps = _steps(engine, folder, recipe, name, given_up)
    if given_up.done():
        raise CancelledError
    if errors := [step["error"] for step in steps if "error" in step]:
        printed = " ".join("".join(step.get("stream", "") for step in steps).split())
        may_be_offline = not own and "non-zero code" in errors[0]
        hint = f" Its steps have no network: fetch in setup, or {_ELSEWHERE}" * may_be_offline
        ending = printable(printed[-400:], 800)
        raise SandboxError(f"{failure}: {errors[0].strip()}. It ended with: {ending}.{hint}")
    return name


def _steps(
    engine: DockerClient, folder: Path, recipe: Recipe, name: str, given_up: Future[None]
) -> list[dict[str, Any]]:
    # The engine ends a build, and removes its container, when the client hangs up. The client
    # shows the connection only to a hook, so the build has a client of its own.
    with closing(engine.new_client()) as api:
        responses: list[object] = []
        api.hooks["response"].append(lambda response, **_: responses.append(response))
        steps = api.build(
            str(folder),
            name,
            forcerm=True,
            rm=True,
            decode=True,
            network_mode="none" if recipe.is_offline else None,
            dockerfile=recipe.dockerfile,
            buildargs=dict(recipe.args),
            target=recipe.target,
        )
        stream = CancellableStream(steps, responses[-1])

        def hang_up(_: object) -> None:
            # The build may be ending by itself.
            with suppress(OSError, AttributeError):
                stream.close()

        given_up.add_done_callback(hang_up)
        try:
            # Not through `stream`, which would take the engine's refusal for the end.
            return list(steps)
        except (OSError, ProtocolError):
            if given_up.done():
                return []
            raise
