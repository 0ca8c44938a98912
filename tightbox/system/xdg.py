"""The user's folders for tightbox, by the XDG base directory specification."""

import os
from pathlib import Path


def xdg_folder(variable: str, under_home: str) -> Path:
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path.home() / under_home) / "tightbox"


def config_folder() -> Path:
    return xdg_folder("XDG_CONFIG_HOME", ".config")
