"""Reads a task's Compose files as Harbor merges them, around the service `main`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from harbor.constants import MAIN_SERVICE_NAME

from tightbox.api.compose import load_compose
from tightbox.api.providers import keep_as_file
from tightbox.netpolicy.task import Task

KEEP_ALIVE = ("sh", "-c", "sleep infinity")


def load_services(
    folder: Path, files: Sequence[Path], image: str | None, variables: Mapping[str, str]
) -> Task:
    """Unless the files say otherwise, `main` runs `image`, or with none it builds `folder`."""
    source = {"image": image} if image else {"build": {"context": "${CONTEXT_DIR}"}}
    main = {**source, "command": KEEP_ALIVE, "x-default": True}
    defaults = _kept("main.json", {"services": {MAIN_SERVICE_NAME: main}})
    paths = [_literal(each) for each in (defaults, *files)]
    project = {"include": [{"path": paths, "project_directory": _literal(folder)}]}
    return load_compose(_kept("compose.json", project), {**variables, "CONTEXT_DIR": str(folder)})


def _kept(name: str, content: object) -> Path:
    return keep_as_file("harbor", name, json.dumps(content, indent=2) + "\n")


def _literal(path: Path) -> str:
    return str(path).replace("$", "$$")
