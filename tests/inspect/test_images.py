from tests.lab.docker import BUSYBOX
from tightbox import preflight


def test_no_audit_holds_under_a_limit_that_the_engine_cannot_enforce(boxes, docker_host):
    image = docker_host.image(BUSYBOX)
    task = boxes.task(f"sandbox: {{backend: docker, runtime: runsc, image: '{image}'}}")
    ceiling = boxes.write("ceiling.yaml", "version: 1\nsandbox: {limits: {processes: 4096}}")
    # Its results are there to be reused.
    assert preflight(task, require="state")
    problems = preflight(task, require="state", policy=ceiling).problems
    assert "cannot enforce the limit on processes" in problems[0]
