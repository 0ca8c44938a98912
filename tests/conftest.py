"""The whole suite runs inside the lab, which has no uplink."""

import gc
import os
import shlex
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.clients.needs import require
from tests.lab.boxes import Boxes
from tests.lab.builds import Builds
from tests.lab.callers import CALLER_KINDS, ORDINARY_ID, PROJECT, Caller
from tests.lab.docker import running_engine
from tests.lab.network import Network
from tests.lab.sizes import sized
from tests.lab.trials import Trials
from tests.lab.worker import enter_test_lab
from tightbox.audits.lab.namespace import require_lab
from tightbox.audits.lab.resources import open_lab_resources
from tightbox.audits.lab.witnesses import ResolverWitness
from tightbox.netpolicy.taskfile.imposed import MACHINE_FOLDER, VARIABLE
from tightbox.proxy.ca import Authority
from tightbox.sandboxes.cache import remove_tree
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.system import syscalls

# Only the long form draws new examples. None is timed, since a busy machine can stall any of them.
settings.register_profile(
    "suite",
    derandomize=sized(True, False),
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("suite")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        require_lab()
    elif config.getoption("numprocesses"):
        # A worker cannot fork once it runs, so each is started in a lab of its own.
        python = shlex.join(["env", "-C", str(PROJECT), sys.executable, "-m", "tests.lab.worker"])
        config.option.tx = [f"popen//python={python}"] * len(config.option.tx)
    else:
        enter_test_lab()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "engine" in item.fixturenames:
            item.add_marker("heavy")


def pytest_collection_finish():
    # Otherwise each full collection walks all that the suite imports, and stalls whatever is timed.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def scratch():
    """A folder that other users can enter, which also takes this user's keys and caches."""
    folder = Path(tempfile.mkdtemp(prefix="tightbox-tests-"))
    folder.chmod(0o755)
    # Caches hold many thousands of folders, which a disk is slow to make and to remove.
    (caches := folder / "cache").mkdir()
    syscalls.mount("tmpfs", str(caches), "tmpfs", 0, "mode=1777")
    # The developer's own ceilings would bind every test. The lab has its own mount namespace.
    if MACHINE_FOLDER.is_dir():
        syscalls.mount("tmpfs", str(MACHINE_FOLDER), "tmpfs", 0, "mode=755")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(VARIABLE, raising=False)
        for kind in ("state", "cache", "data", "config"):
            patch.setenv(f"XDG_{kind.upper()}_HOME", str(folder / kind))
        patch.setenv("TIGHTBOX_STORAGE", str(folder))
        yield folder
    syscalls.detach_mount(str(caches))
    remove_tree(folder)


@pytest.fixture(scope="session")
def supervisor():
    with Supervisor() as shared:
        yield shared


@pytest.fixture(scope="session")
def lab_authority():
    return Authority.create()


@pytest.fixture
def network(lab_authority):
    """The world outside the sandbox: a resolver, an allowed server and forbidden witnesses."""
    world = Network(lab_authority)
    with world.running, ResolverWitness(world.addresses_of) as world.resolver:
        world.start()
        yield world


@pytest.fixture
def trials(supervisor, lab_authority, tmp_path):
    (tmp_path / "ca.pem").write_text(lab_authority.certificate_pem)
    return Trials(supervisor, tmp_path)


@pytest.fixture
def boxes(lab_authority, tmp_path):
    (tmp_path / "ca.pem").write_text(lab_authority.certificate_pem)
    return Boxes(tmp_path)


@pytest.fixture
def builds(supervisor, lab_authority, tmp_path):
    (tmp_path / "ca.pem").write_text(lab_authority.certificate_pem)
    return Builds(supervisor, tmp_path)


@pytest.fixture(scope="session")
def engine(scratch):
    """A real Docker engine, which the ordinary caller may use through its group."""
    (folder := scratch / "cache" / "docker").mkdir()
    with running_engine(folder, ORDINARY_ID) as running:
        yield running


@pytest.fixture(params=CALLER_KINDS)
def caller(request, scratch, lab_authority):
    """Someone at a command line: root where the suite runs as root, and an ordinary user."""
    return _caller(request.param, scratch, lab_authority)


@pytest.fixture
def me(scratch, lab_authority):
    """Whoever runs the suite, at a command line."""
    return _caller("root" if os.geteuid() == 0 else "ordinary", scratch, lab_authority)


@pytest.fixture
def subordinate(scratch, tmp_path):
    """An ordinary user with subordinate ids, granted in the lab's own view of /etc alone."""
    require("newuidmap")
    person = Caller("ordinary", scratch)
    with open("/etc/passwd") as file:
        accounts = f"{file.read()}lab:x:{person.uid}:{person.uid}::/:/bin/sh\n"
    tables = {"passwd": accounts, "subuid": "lab:700000:65536\n", "subgid": "lab:800000:65536\n"}
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
        syscalls.mount(str(tmp_path / name), f"/etc/{name}", None, syscalls.MS_BIND)
    yield person
    for name in tables:
        syscalls.detach_mount(f"/etc/{name}")


def _caller(kind, scratch, authority):
    person = Caller(kind, scratch)
    person.write("ca.pem", authority.certificate_pem)
    return person


@pytest.fixture(scope="module")
def lab_resources(tmp_path_factory):
    before = dict(os.environ)
    with open_lab_resources(tmp_path_factory.mktemp("audit")) as lab:
        yield lab
    os.environ.clear()
    os.environ.update(before)
