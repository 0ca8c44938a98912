"""A private engine needs root, so for anyone else these tests are not defined."""

import pytest

from tests.lab.boxes import AS_ROOT
from tests.lab.callers import Caller
from tests.lab.docker import BUSYBOX

_WITH_AN_ENGINE = ["test_docker.py", "test_compose.py", "test_confinement.py", "test_transfer.py"]
collect_ignore = [] if AS_ROOT else _WITH_AN_ENGINE


@pytest.fixture(scope="module")
def docker_host(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
        yield engine


@pytest.fixture
def member(engine, scratch, lab_authority):
    """An ordinary user, whose one privilege is the engine's group."""
    person = Caller("ordinary", scratch)
    person.env |= engine.env
    person.write("ca.pem", lab_authority.certificate_pem)
    engine.image(BUSYBOX)
    return person
