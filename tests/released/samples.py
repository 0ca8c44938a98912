"""Where the samples are, and the folder that their tasks were run on."""

import json
import shutil
from pathlib import Path

V1 = Path(__file__).with_name("v1")
MADE_IN = "/srv/sample"
SALT = "a fixed salt"


def expected(name):
    return json.loads((V1 / "expected" / f"{name}.json").read_bytes())


def build_tree(root):
    """Built and not stored, since Git keeps neither an empty folder nor exact modes."""
    for name in ("", "bin", "bin/deep", "empty"):
        (root / name).mkdir()
        (root / name).chmod(0o755)
    # "bin.txt" sorts before "bin/run" as text, and after it in a walk.
    modes = {"bin/run": 0o755, "bin/deep/data": 0o600, "bin.txt": 0o644, "caf\u00e9": 0o644}
    for name, mode in (modes | {"Dockerfile": 0o644}).items():
        (root / name).write_bytes(f"# {name}\n".encode())
        (root / name).chmod(mode)
    (root / "link").symlink_to("bin/run")


def lay_out(folder):
    """The tasks that were run, beside the folders that they name."""
    shutil.copytree(V1 / "runs", folder, dirs_exist_ok=True)
    for name in ("fixture", "data", "grader", "system", "image"):
        build_tree(folder / name)
    return folder
