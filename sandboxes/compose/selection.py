"""Chooses a project's files, variables and profiles as the `docker compose` command does."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tightbox.netpolicy.errors import Problem, TaskError
from tightbox.sandboxes.compose.env_files import read_variables, texts_of

# Each in Compose's order of preference.
_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDE_NAMES = tuple(
    f"{stem}.override.{ending}"
    for stem in ("compose", "docker-compose")
    for ending in ("yml", "yaml")
)
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")


@dataclass(frozen=True, slots=True)
class Selection:
    files: tuple[Path, ...]
    variables: Mapping[str, str]
    env_files: tuple[Path, ...]
    """Those that gave the variables."""
    doubt: str | None = None
    """Why these may not be the files that the user runs."""
    other: "Selection | None" = None
    """Those that the user may run instead."""

    @property
    def profiles(self) -> set[str]:
        return {each.strip() for each in self.variables.get("COMPOSE_PROFILES", "").split(",")}


def select(paths: Sequence[Path], environment: Mapping[str, str], *, as_named: bool) -> Selection:
    """A folder means what Compose reads there with no -f.

    So does a lone file that Compose could find by itself, unless `as_named`.
    """
    first = paths[0]
    if as_named or len(paths) > 1:
        return _named([_usual_file(each) if each.is_dir() else each for each in paths], environment)
    if first.is_dir():
        return _found_in(first, environment)
    if first.name not in _USUAL_NAMES or not first.exists():
        with suppress(TaskError):
            found = _found_in(first.parent, environment)
            if found.variables.get("COMPOSE_FILE") and _is_among(first, found.files):
                return found
        return _named([first], environment)
    found = _found_in(first.parent, environment)
    if _is_among(first, found.files):
        return found
    doubt = (
        f"You named {first}, but docker compose in that folder reads "
        f"{', '.join(map(str, found.files))}. Name the folder if you run it with no -f, or else "
        "pass --no-override."
    )
    # COMPOSE_FILE is someone's choice. A second usual name is more likely left over.
    if found.variables.get("COMPOSE_FILE"):
        return replace(found, doubt=doubt, other=_named([first], environment))
    return replace(found, files=(first, *found.files[1:]), doubt=doubt, other=found)


def _is_among(file: Path, files: Sequence[Path]) -> bool:
    return os.path.abspath(file) in map(os.path.abspath, files)


def _named(files: Sequence[Path], environment: Mapping[str, str]) -> Selection:
    start = _with_settings(Selection(tuple(files), environment, ()), files[0].parent, Path())
    return _with_variables(start, files[0].parent, Path(), environment, start.variables)


def _found_in(folder: Path, environment: Mapping[str, str]) -> Selection:
    environment = {**environment, "PWD": os.path.abspath(folder)}
    start = _with_settings(Selection((), environment, ()), folder, folder)
    here = _with_variables(start, folder, folder, environment, start.variables)
    if listed := here.variables.get("COMPOSE_FILE"):
        separator = here.variables.get("COMPOSE_PATH_SEPARATOR") or os.pathsep
        files = [folder / each for each in listed.split(separator)]
        for file in files:
            if not file.is_file():
                raise _error(file, "COMPOSE_FILE names this, which is not a file here.")
    else:
        file = _usual_file(folder)
        files = [file, *list(filter(Path.exists, map(file.with_name, _OVERRIDE_NAMES)))[:1]]
    # The first file's folder is the project's, and may have variables of its own.
    here = replace(here, files=tuple(files))
    return _with_variables(here, files[0].parent, folder, environment, start.variables)


def _usual_file(folder: Path) -> Path:
    for place in (folder, *Path(os.path.abspath(folder)).parents):
        if found := next(filter(Path.exists, (place / name for name in _USUAL_NAMES)), None):
            return found
    raise _error(folder, "The folder has no compose.yaml. Name the file.")


def _with_settings(start: Selection, folder: Path, working_folder: Path) -> Selection:
    """Compose reads the variables once beforehand, and keeps those that are its own settings."""
    given = start.variables
    read = _with_variables(start, folder, working_folder, given, given)
    own = {name: text for name, text in read.variables.items() if name.startswith("COMPOSE_")}
    return replace(read, variables={**own, **given})


def _with_variables(
    selection: Selection,
    folder: Path,
    working_folder: Path,
    environment: Mapping[str, str],
    settings: Mapping[str, str],
) -> Selection:
    """The variables that it has already take precedence."""
    files = [
        working_folder / name
        for name in environment.get("COMPOSE_ENV_FILES", "").split(",")
        if name
    ]
    if not files:
        disabled = settings.get("COMPOSE_DISABLE_ENV_FILE", "0").lower()
        if disabled not in (*_TRUE, *_FALSE):
            raise _error(folder, "COMPOSE_DISABLE_ENV_FILE is neither true nor false. Correct it.")
        file = folder / ".env"
        files = [file] if disabled in _FALSE and file.exists() and not file.is_dir() else []
    read: dict[str, str] = {}
    for file in files:
        read |= texts_of(read_variables(file, selection.variables, read))
    return replace(
        selection,
        variables={**read, **selection.variables},
        env_files=tuple(dict.fromkeys([*selection.env_files, *files])),
    )


def _error(path: Path, cause: str) -> TaskError:
    return TaskError(path, [Problem(None, cause)])
