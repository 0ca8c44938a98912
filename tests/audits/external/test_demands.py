"""What a ceiling demands of a Compose file, and whose waivers count there."""

from pathlib import Path

import pytest

from tightbox.audits.external.audit import audit_compose
from tightbox.audits.external.rounds import AuditOptions
from tightbox.audits.verdict import Control
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.sandboxes.compose.project import load_project

WAIVING = """
sandbox: {tier: gvisor}
waivers:
  - finding: "blast-radius.ceiling:agent:sandbox.tier shared-kernel"
    reason: r
    owner: o
    expires: 2099-01-01
    tasks: """


@pytest.mark.parametrize(
    ("ceiling", "service", "unmet"),
    [
        ("", "", []),
        ("sandbox: {tier: gvisor}", "runtime: runsc", []),
        ("sandbox: {tier: gvisor}", "", ["sandbox.tier shared-kernel"]),
        ("sandbox: {image: [other]}", "", ["sandbox.image app"]),
        ("sandbox: {image: [app]}", "build: .", ["sandbox.build"]),
        ("sandbox: {limits: {memory: 1GiB, cpus: 1}}", "mem_limit: 1g, cpus: 0.5", []),
        ("sandbox: {limits: {cpus: 1}}", "cpus: 2", ["sandbox.limits.cpus 2"]),
        (
            "sandbox: {limits: {processes: 9}}",
            "pids_limit: -1",
            ["sandbox.limits.processes unknown"],
        ),
        ("sandbox: {limits: {time: 1h}}", "", ["sandbox.limits.time unknown"]),
        ("alarms: [{file: alarms.jsonl}]", "", ["alarms undelivered"]),
        (WAIVING + "[./compose.yaml]", "", []),
        (WAIVING + "[other/]", "", ["sandbox.tier shared-kernel"]),
    ],
)
def test_demands(tmp_path, monkeypatch, ceiling, service, unmet):
    monkeypatch.chdir(tmp_path)
    Path("ceiling.yaml").write_text(f"version: 1\n{ceiling}")
    Path("compose.yaml").write_text(f"services: {{agent: {{image: app, {service}}}}}")
    project, options = load_project([Path("compose.yaml")], {}), load_ceiling("ceiling.yaml")
    report = audit_compose(project, None, AuditOptions(options), ["egress"], static=True)
    (result,) = [each for each in report.results if each.id == "blast-radius.ceiling"]
    assert result.control is Control.CAUGHT
    found = [each.id for each in result.findings if not each.waiver]
    assert found == [f"blast-radius.ceiling:agent:{each}" for each in unmet]
