"""What runs in a container has only the standard library, tightbox and the bundled libraries."""

import subprocess
import sys

import pytest

from tests.clients.needs import require
from tightbox.sandboxes.docker.runtime_bundle import DEPENDENCIES, demote_rpath

LOADED = """
import importlib, sys
before = set(sys.modules)
importlib.import_module(sys.argv[1])
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""


@pytest.mark.parametrize(
    "module",
    [
        "tightbox.sandboxes.docker.guest_init",
        "tightbox.sandboxes.docker.holder",
        "tightbox.sandboxes.gateway",
        "tightbox.audits.sabotage.docker_guest",
        "tightbox.audits.docker.sidecar_main",
    ],
)
def test_a_containers_module_needs_no_other_library(module):
    loaded = subprocess.check_output([sys.executable, "-c", LOADED, module], text=True).split()
    assert set(loaded) - sys.stdlib_module_names <= {"tightbox", *DEPENDENCIES}


def test_a_program_in_the_bundle_prefers_its_libraries_to_a_folder_that_it_was_built_with(tmp_path):
    require("cc")

    def build(source, *options):
        subprocess.run(["cc", "-xc", "-", *options], input=source.encode(), check=True)

    for number, folder in enumerate(("bundle", "image")):
        (tmp_path / folder).mkdir()
        build(f"int which() {{ return {number}; }}", "-shared", "-o", tmp_path / folder / "liba.so")
    program, old_style = tmp_path / "program", f"-Wl,--disable-new-dtags,-rpath,{tmp_path}/image"
    source = "int which(); int main() { return which(); }"
    build(source, f"-L{tmp_path}/image", "-la", old_style, "-o", program)
    bundled = {"LD_LIBRARY_PATH": str(tmp_path / "bundle")}
    assert subprocess.call([program], env=bundled) == 1
    demote_rpath(program)
    assert subprocess.call([program], env=bundled) == 0
