"""Says what a file is that was given in place of a task, and how to use it."""

import os
import re
from pathlib import Path

from tightbox.netpolicy.text import decode

_LOOKED_AT = 64 * 1024
_AS_AN_IMAGE = 'write a task with "version: 1" and "sandbox: {backend: docker, build: FOLDER}"'
_DOCKERFILE = (
    f"This is a Dockerfile, not a task. To run in its image, {_AS_AN_IMAGE}, where FOLDER holds it."
)
_HARBOR = (
    "This is TOML, such as a Harbor task, and a tightbox task is YAML. To run in the image of its "
    f"environment folder, {_AS_AN_IMAGE}."
)
_TOML = 'This is TOML, and a task is YAML. "tightbox init" writes one to start from.'
_PROGRAM = (
    "This is a program, not a task. Name a task first, and the command after it: "
    "tightbox run task.yaml -- COMMAND"
)
_INSPECT = 'This is an Inspect task. Run it with "inspect eval" and "--sandbox tightbox".'
_DEV_CONTAINER = (
    'This is a dev container, not a task. Write a task with "version: 1" and its image, as in '
    '"sandbox: {backend: docker, image: NAME}".'
)
_KUBERNETES = 'This is a Kubernetes manifest, not a task. "tightbox init" writes a task.'
_LIST = 'This is a list of trials, not a task. Run it with "tightbox batch".'
_LOG = 'This is a trial\'s evidence, not a task. Read its folder with "tightbox report".'

# The first that fits counts: a pattern for the file's name, one for its start, and what to say.
_FORMATS = (
    (r"(.*\.)?(docker|container)file(\..*)?", "", _DOCKERFILE),
    (r"task\.toml", "", _HARBOR),
    (r".*\.toml", "", _TOML),
    (r"\.?devcontainer\.json", "", _DEV_CONTAINER),
    (r"events\.jsonl|trial\.json", "", _LOG),
    (r".*\.jsonl", "", _LIST),
    (r".*\.py", r"(?m)^(from|import) inspect_ai", _INSPECT),
    (r".*\.(py|sh|[mc]?js)", "", _PROGRAM),
    (r".*", r"\A(#!|\x7fELF)", _PROGRAM),
    (r".*", r"\A((#.*|ARG .*|[ \t\r]*)\n)*+FROM \S", _DOCKERFILE),
    (r".*", r'\A((#.*|[ \t\r]*)\n)*+(\[[\w.]+\]\s*\n)?[\w.]+ = ["\d\[{tf]', _TOML),
    (r".*", r"(?m)^apiVersion: ", _KUBERNETES),
)
# A Dockerfile may hold such a line too, after its FROM.
_A_TASKS_VERSION = re.compile(r"""\A((?!FROM ).*\n)*?[ {]*["']?version["']?: *["']?1""")
_IN_A_FOLDER = ("task.yaml", "task.toml", "Dockerfile")


def what_else(path: Path) -> str | None:
    """For a file that did not load. None if it may have been meant as a task."""
    if inner := next((each for each in _IN_A_FOLDER if os.path.isfile(path / each)), None):
        advice = what_else(path / inner) or "Name that file."
        return f"This is a folder. It holds {inner}: {advice}"
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            start = decode(file.read(_LOOKED_AT), errors="replace")
    except OSError:
        return None
    if _A_TASKS_VERSION.search(start):
        return None
    name = path.name.lower()
    fitting = (
        advice
        for names, opening, advice in _FORMATS
        if re.fullmatch(names, name) and re.search(opening, start)
    )
    return next(fitting, None)
