import os
from importlib import import_module

import pytest

from tests.harbor.jobs import QUIET
from tests.lab import images
from tests.lab.trials import task_text

# Before Harbor is imported.
os.environ.update(QUIET)


@pytest.fixture(scope="session", autouse=True)
def compiled():
    """The ordinary user cannot write bytecode, and would compile these at every start."""
    for name in ("harbor.cli.main", "tightbox.harbor", "tightbox.proxy.parser"):
        import_module(name)


@pytest.fixture(scope="session")
def small_image(scratch):
    """BusyBox, with the user agent, who owns the WORKDIR."""
    layers = [images.busybox(), images.layer({"app": images.folder(uid=1000, gid=1000)})]
    return images.write_layout(scratch / "small", layers, WorkingDir="/app")


@pytest.fixture
def operator_file(tmp_path, lab_authority):
    (tmp_path / "ca.pem").write_text(lab_authority.certificate_pem)

    def write(*parts):
        (path := tmp_path / "operator.yaml").write_text(task_text(*parts))
        return str(path)

    return write
