"""What audits, ceilings and certificates make of an open network."""

import pytest

from tests.audits.static.conftest import detections
from tests.audits.static.test_rule_findings import waiving
from tests.lab.trials import task_text
from tightbox.audits.audit import audit_task
from tightbox.audits.certificates.settings import settings_of
from tightbox.audits.statement import statement
from tightbox.audits.static.assumptions import assumptions
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.static.rules import open_network
from tightbox.audits.verdict import Outcome
from tightbox.netpolicy.taskfile.ceiling import load_under

OPEN, SETUP = "network: {open: true}", "setup: {run: 'true', open: true}"
DELEGATED = "network: {open: true, upstream: {proxy: 'proxy.test:3128', resolve: proxy}}"
FINDING = "egress.open-hosts:network.open"
READING = "{host: a.test, methods: GET}"


@pytest.fixture
def load(tmp_path):
    def load(*parts, ceiling=None):
        (tmp_path / "task.yaml").write_text(task_text(*parts))
        (tmp_path / "ceiling.yaml").write_text(task_text(ceiling or ""))
        return load_under(tmp_path / "task.yaml", ceiling and tmp_path / "ceiling.yaml")

    return load


@pytest.mark.parametrize(
    ("task", "ceiling", "subjects"),
    [
        (OPEN, "network: {allow: [a.test]}", ["network.open"]),
        (OPEN, SETUP.replace("run: 'true', ", ""), ["network.open"]),
        (SETUP, "network: {allow: [a.test]}", ["setup.open"]),
        (SETUP, f"{OPEN}\nsetup: {{allow: [a.test]}}", ["setup.open"]),
        (SETUP, "network: {allow: [a.test]}\nsetup: {open: true}", []),
        (f"{OPEN}\n{SETUP}", OPEN, []),
        ("network: {allow: ['*.a.test']}", OPEN, []),
        ("network: {allow: [db.internal]}", OPEN, ["network.allow db.internal"]),
        ("network: {allow: [{host: a.test, ports: 22, protocol: tcp}]}", OPEN, ["network.allow"]),
        (OPEN, "network: {open: true, deny: [a.test]}", ["network.open against network.deny"]),
        ("network: {open: true, deny: [a.test]}", "network: {open: true, deny: [a.test]}", []),
        (OPEN, f"network: {{open: true, allow: [{READING}]}}", ["network.open against"]),
        (*[f"network: {{open: true, allow: [{READING}]}}"] * 2, []),
        (OPEN, "network: {open: true, budget: {requests: 5}}", ["network.budget"]),
    ],
)
def test_a_ceiling_must_allow_it(load, task, ceiling, subjects):
    found = [each.id.partition(":")[2] for each in unwaived_findings(load(task, ceiling=ceiling))]
    assert len(found) == len(subjects)
    assert all(map(str.startswith, found, subjects))


def test_it_breaches_egress_until_waived_and_no_check_says_that_it_is_closed(load):
    report = audit_task(load(OPEN), required=["egress"], quick=True)
    (breach,) = (each for each in report.results if each.verdict is Outcome.BREACHED)
    assert [each.id for each in breach.findings] == [FINDING]
    verdicts = {each.id: each.verdict for each in report.results}
    assert verdicts["egress.unlisted-host"] is Outcome.NOT_APPLICABLE
    task = load(OPEN, waiving(FINDING))
    assert audit_task(task, required=["egress"], quick=True).verdict is Outcome.HELD
    assert [each.accepted_by for each in assumptions(task)] == ["waiver"]
    assert "network.open" in statement(task)[0]


def test_the_address_guard_does_not_hold_where_an_upstream_proxy_has_it(load):
    task = load(DELEGATED, waiving(FINDING))
    report = audit_task(task, required=["egress"], quick=True)
    verdicts = {each.id: each.verdict for each in report.results}
    assert verdicts["egress.open-network"] is Outcome.NOT_APPLICABLE
    assert any("metadata" in each and "deny rules" in each for each in statement(task))
    setup = load(DELEGATED.replace("open: true, ", ""), SETUP)
    assert any("metadata" in each and "deny rules" in each for each in statement(setup))


def test_a_waived_finding_stays_in_the_report(load):
    network = "network: {open: true, allow: [api.openai.com]}"
    (found,) = detections("egress.model-apis", load(network))
    task = load(network, waiving(id := f"egress.model-apis:{found.subject}"))
    report = audit_task(task, required=["egress"], quick=True)
    assert [f.id for each in report.results for f in each.findings if f.waiver] == [id]


@pytest.mark.parametrize(
    ("rules", "count"),
    [
        ("", 1),
        ("deny: [{host: a.test, methods: POST}]", 1),
        ("deny: [a.test]", 0),
        (f"allow: [{READING}]", 0),
    ],
)
def test_it_may_not_write_to_a_ceilings_shared_host(load, rules, count):
    task = load(f"network: {{open: true, {rules}}}", ceiling=f"{OPEN}\nshared: [a.test]")
    assert len(detections("blast-radius.shared-hosts", task)) == count


def test_an_open_setup_is_named_and_is_no_finding(load):
    task = load(SETUP)
    assert not list(open_network(task))
    assert any("any public host (setup.open)" in each for each in statement(task))


def test_a_real_key_may_be_used_there_and_is_judged(load):
    key = "credentials: [{name: k, kind: github, env: K, use_at: github.com, real_from_env: R}]"
    assert [each.channel for each in detections("credentials.real-keys", load(OPEN, key))] == [
        "shared"
    ]


def test_digests_and_certificates_bind_it(load):
    closed, opened = load("setup: 'true'"), load(OPEN, SETUP)
    assert closed.digest == load("setup: 'true'", "network: {open: false}").digest != opened.digest
    added = settings_of(opened, "salt").keys() - settings_of(closed, "salt").keys()
    assert added == {"network.open", "setup.open"}
