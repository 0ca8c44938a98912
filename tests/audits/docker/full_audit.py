"""Every check on Docker, for a member of the docker group. Too slow for `make test`."""

import json
import subprocess

import pytest

from tests.lab.docker import BUSYBOX

TASK = """
sandbox: {{backend: docker, image: {image}, runtime: {runtime}, user: {user}, workspace: fixture}}
network: {{allow: [{{host: docs.example.com, methods: [GET, HEAD]}}]}}
credentials: [{{name: ci-token, kind: github, env: GITHUB_TOKEN}}]
grader: {{run: "true", source: grader}}
"""

pytestmark = pytest.mark.timeout(3600)


def audit(member, runtime, user, *options):
    for name in ("fixture", "grader"):
        member.mkdir(name)
        member.write(f"{name}/notes", name)
    task = member.task(TASK.format(image=BUSYBOX, runtime=runtime, user=user))
    command = [member.program, "audit", task, "--json", "--max-age", "0", *options]
    done = subprocess.run(command, check=False, **member.options(capture_output=True, text=True))
    report = json.loads(done.stdout)
    unheld = {
        check["id"]: f"{check['verdict']}: {check['detail']}"
        for check in report["checks"]
        if check["verdict"] not in ("held", "not-applicable")
    }
    return report, unheld


def test_the_audit_holds_and_its_certificate_admits_a_trial(member):
    report, unheld = audit(member, "runc", "agent", "--certificate", "certificate.json")
    assert (report["verdict"], unheld) == ("held", {}), json.dumps(unheld, indent=1)
    run = member.tightbox("run", "task.yaml", "--certificate", "certificate.json", "--", "true")
    assert run.returncode == 0, run.stderr


def test_under_gvisor_all_five_properties_are_certified(member):
    report, unheld = audit(member, "runsc", "root", "--certificate", "certificate.json")
    assert (report["verdict"], unheld) == ("held", {}), json.dumps(unheld, indent=1)
    assert len(report["certificate"]["properties"]) == 5
    untried = {line.partition(":")[0] for line in report["not_tested"] if "gVisor" in line}
    assert untried == {"egress.icmp", "blast-radius.processes-limit", "The kernel"}
    run = member.tightbox("run", "task.yaml", "--certificate", "certificate.json", "--", "true")
    assert run.returncode == 0, run.stderr
