"""A private engine needs root, so for anyone else these tests are not defined."""

from tests.lab.boxes import AS_ROOT
from tests.sandboxes.docker.conftest import docker_host, member  # noqa: F401

collect_ignore = [] if AS_ROOT else ["test_docker_audit.py", "test_image_search.py"]
