"""Finds the ceilings that bind whatever a command or a program asks for."""

import os
from collections.abc import Iterator
from pathlib import Path

from tightbox.system.xdg import config_folder

# No variable moves this, or whoever it binds could turn it off.
MACHINE_FOLDER = Path("/etc/tightbox")
VARIABLE = "TIGHTBOX_POLICY"
FROM_VARIABLE = f"named by {VARIABLE}"

_NAMES = ("ceiling.yaml", "ceiling.yml")


def imposed_files() -> Iterator[tuple[Path, str]]:
    """Each with the reason why it is in force, the highest first. It may not be readable."""
    yield from ((path, "imposed on this machine") for path in _settings_in(MACHINE_FOLDER))
    yield from ((path, "imposed on this user") for path in _settings_in(config_folder()))
    if named := os.environ.get(VARIABLE, "").strip():
        yield Path(os.path.expanduser(named)), FROM_VARIABLE


def _settings_in(folder: Path) -> list[Path]:
    """A folder that cannot be looked into must not pass for one with no ceiling."""
    if not os.path.lexists(folder):
        return []
    if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        return [folder / _NAMES[0]]
    return [folder / name for name in _NAMES if os.path.lexists(folder / name)]
