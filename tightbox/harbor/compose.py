"""Reads a task's Compose files as Harbor merges them, around the service `main`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from harbor.constants import MAIN_SERVICE_NAME

from tightbox.api.compose import load_compose
from tightbox.api.providers import keep_as_file
from tightbox.netpolicy.task import Task

KEEP_ALIVE = ("sh", "-c", "sleep infinity")

# Older tasks mount Harbor's folders for logs themselves. Here those are downloaded, so volumes do.
_LOGS = {"VERIFIER_LOGS": "verifier", "AGENT_LOGS": "agent", "ARTIFACTS": "artifacts"}
_VOLUMES = {f"HOST_{key}_PATH": f"harbor-{name}" for key, name in _LOGS.items()}
_TARGETS = {f"ENV_{key}_PATH": f"/logs/{name}" for key, name in _LOGS.items()}


def load_services(
    folder: Path, files: Sequence[Path], image: str | None, variables: Mapping[str, str]
) -> Task:
    """Unless the files say otherwise, `main` runs `image`, or with none it builds `folder`."""
    source = {"image": image} if image else {"build": {"context": "${CONTEXT_DIR}"}}
    main = {**source, "command": KEEP_ALIVE, "x-default": True}
    volumes = dict.fromkeys(_VOLUMES.values())
    defaults = _kept("main.json", {"services": {MAIN_SERVICE_NAME: main}, "volumes": volumes})
    paths = [_literal(each) for each in (defaults, *files)]
    project = {"include": [{"path": paths, "project_directory": _literal(folder)}]}
    given = {**variables, **_VOLUMES, **_TARGETS, "CONTEXT_DIR": str(folder)}
    return load_compose(_kept("compose.json", project), given)


def _kept(name: str, content: object) -> Path:
    return keep_as_file("harbor", name, json.dumps(content, indent=2) + "\n")


def _literal(path: Path) -> str:
    return str(path).replace("$", "$$")
