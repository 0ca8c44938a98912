from tests.lab.docker import BUSYBOX
from tightbox import preflight
from tightbox.sandboxes.docker.client import connect


def test_no_audit_holds_under_a_limit_that_the_engine_cannot_enforce(
    boxes, docker_host, monkeypatch
):
    task = boxes.task(f"sandbox: {{backend: docker, image: '{docker_host.image(BUSYBOX)}'}}")
    ceiling = boxes.write("ceiling.yaml", "version: 1\nsandbox: {limits: {disk: 64GiB}}")
    monkeypatch.setitem(connect().info, "Driver", "vfs")
    # Its results are there to be reused.
    assert preflight(task, require="state")
    problems = preflight(task, require="state", policy=ceiling).problems
    assert "cannot enforce the limit on disk" in problems[0]
