"""The Debian bases that `prepare.py` makes, and the lab's servers from which they install.

Both take apt's and pip's packages from allowed.test. Only "python" has Python and pip.
"""

import functools
import importlib.metadata
import io
import zipfile

import pytest

from tests.clients.servers import Site
from tests.images.prepare import FOLDER, PACKAGES

WHEELS = ("pytest", "iniconfig", "packaging", "pluggy", "pygments")


def base_image(name="debian"):
    """Its name for `sandbox.image` or `FROM`."""
    return f"oci:{_prepared() / 'layout'}:{name}"


def base_tar(name="debian"):
    """Its one layer."""
    return _prepared() / f"{name}.tar"


def serve_packages(network):
    """Returns the site, to which `publish_wheel` can add."""
    site = Site()
    for path in _prepared().glob(f"{PACKAGES.name}/*.deb"):
        site.add(f"/debian/{path.name}", path.read_bytes())
    for path in ("/debian/Packages", "/debian/./Packages"):
        site.add(path, (PACKAGES / "Packages").read_bytes())
    for name in WHEELS:
        filename, wheel = _wheel(name)
        site.add(f"/packages/{filename}", wheel)
        link = f'<!DOCTYPE html><a href="/packages/{filename}">{filename}</a>'
        site.add(f"/simple/{name}/", link, "text/html")
    for server in (network.http, network.https):
        server.routes |= dict.fromkeys(("/debian/", "/simple/", "/packages/"), site.serve)
    return site


@functools.cache
def _wheel(name):
    """Packed again from the suite's own copy, which is pure Python."""
    installed = importlib.metadata.distribution(name)
    with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
        for path in installed.files:
            if ".." not in path.parts and path.suffix != ".pyc":
                wheel.writestr(str(path), path.read_binary())
    return f"{name}-{installed.version}-py3-none-any.whl", data.getvalue()


def _prepared():
    if not FOLDER.exists():
        pytest.fail("Run python -m tests.images.prepare first, as root.", pytrace=False)
    return FOLDER
