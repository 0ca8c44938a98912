"""What runs in a container has only the standard library, tightbox and the bundled libraries."""

import subprocess
import sys

import pytest

from tightbox.sandboxes.docker.runtime_bundle import DEPENDENCIES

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
        "tightbox.sandboxes.docker.netns_holder",
        "tightbox.sandboxes.gateway",
        "tightbox.audits.sabotage.docker_guest",
        "tightbox.audits.docker.sidecar_main",
    ],
)
def test_a_containers_module_needs_no_other_library(module):
    loaded = subprocess.check_output([sys.executable, "-c", LOADED, module], text=True).split()
    assert set(loaded) - sys.stdlib_module_names <= {"tightbox", *DEPENDENCIES}
