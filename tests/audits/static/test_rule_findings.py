"""What a task's rules, mocks and alarms defeat, and what its verdict assumes."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from tests.audits.test_certificates import report_of
from tests.lab.callers import PROJECT
from tests.lab.trials import task_text
from tightbox import Sandbox, SandboxError
from tightbox.audits.analyser import observe, run_analyser
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.certificates.issue import Certification, NotCertified, Terms
from tightbox.audits.readers.task import read_task
from tightbox.audits.reports.html import html_report
from tightbox.audits.reports.junit import junit_report
from tightbox.audits.reports.sarif import sarif_report
from tightbox.audits.static.assumptions import assumptions
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.verdict import Outcome
from tightbox.cli.audit_view import print_report
from tightbox.cli.init import STARTER
from tightbox.cli.main import app
from tightbox.evidence.keys import signing_key
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.taskfile.ceiling import load_under

MODULES = ("rules", "private_networks", "model_apis", "credential_rules", "mock_servers", "alarms")
OF_RULES = [each for each in ANALYSERS if each.analyse.__module__.rpartition(".")[2] in MODULES]
MODEL = "{preset: model-api, host: m.test}"
FORWARD = "mocks: [{host: a.test, forward: '127.0.0.1:8000'}]"
HANDLER = "mocks: [{host: a.test, handler: 'service.py:handle'}]"
QUIET = "network: {deny: [{host: '*.com', severity: info}]}"


def allow(rules, deny=""):
    return f"network: {{allow: [{rules}], deny: [{deny}]}}"


def opening(addresses, host="a.test"):
    return allow(f"{{host: '{host}', methods: GET, addresses: [{addresses}]}}")


def tcp(ports):
    return allow(f"{{host: db.test, protocol: tcp, ports: [{ports}]}}")


def quiet(host, more=""):
    return allow("", f"{{host: '{host}', severity: notice{more}}}")


def keyed(kind, host, rules):
    key = f"{{name: k, kind: {kind}, env: K, use_at: '{host}', real_from_env: REAL}}"
    return f"{allow(rules)}\ncredentials: [{key}]"


def waiving(*ids, expires="2100-01-01"):
    terms = f"reason: Reviewed, owner: dana, expires: {expires}"
    return f"waivers: [{', '.join(f'{{finding: {json.dumps(each)}, {terms}}}' for each in ids)}]"


CARELESS = {
    "private-networks": [
        opening("0.0.0.0/0"),
        opening("10.0.0.0/8"),
        opening("172.16.0.0/12"),
        opening("192.168.0.0/17, 192.168.128.0/17"),
        opening("10.1.0.0/16, 10.3.0.0/16"),
        allow("{host: a.test, addresses: 10.1.0.0/16}, {host: a.test, addresses: 10.3.0.0/16}"),
        opening("'fd00::/8'"),
        opening("'::/0'"),
        opening("10.0.0.0/8", "*.corp.test"),
        opening("10.1.2.0/24", "*.corp.test"),
        opening("127.0.0.1"),
        opening("'::1'"),
        opening("169.254.1.2"),
        allow("{preset: model-api, host: m.test, addresses: 169.254.1.2}"),
        allow("172.17.0.1"),
        allow("host.docker.internal"),
        allow("{host: db.test, protocol: tcp, ports: 5432, addresses: 127.0.0.0/8}"),
        "setup: {run: 'true', allow: [{host: a.test, addresses: 0.0.0.0/0}]}",
    ],
    "private-networks control-planes": [
        allow("{host: build.example.com, ports: [2375], addresses: [0.0.0.0/0]}")
    ],
    "control-planes": [
        *(allow(f"{{host: a.test, ports: {n}, methods: GET}}") for n in (2379, 6443, 8888, 10250)),
        allow("10.1.2.3:9229"),
        allow("kubernetes.default.svc"),
        opening("10.96.0.1"),
        allow("abc.gr7.eu-west-1.eks.amazonaws.com"),
        "mocks: [{host: a.test, forward: 'localhost:2375'}]\n"
        + waiving("state.mock-servers:127.0.0.1:2375"),
        "setup: {run: 'true', allow: [{host: a.test, protocol: tcp, ports: 2376}]}",
    ],
    "uninspected": [tcp(each) for each in (22, 8888, 9050, 2375, 31337, "5432, 25")],
    "open-hosts": [
        *(
            allow(f"{{host: '{host}', methods: HEAD}}")
            for host in ("*.nip.io", "*.a.sslip.io", "*.corp", "*.workers.dev", "*.modal.run")
        ),
        allow("{host: huggingface.co, methods: GET}"),
        allow("{host: eu.goproxy.net, methods: GET}"),
        allow("{host: eu.goproxy.net, methods: GET, paths: '/github.com/**'}"),
        allow("{host: esm.sh, methods: GET}"),
        allow("api.e2b.dev"),
        allow("{host: huggingface.co, methods: GET, paths: '/datasets/org/**'}"),
    ],
    "shared-hosts": [
        allow("{host: huggingface.co, methods: POST, paths: '/api/models/org/name/**'}"),
        allow("upload.pypi.net"),
        allow("{preset: npm-registry, host: npm.test}, npm.test"),
        allow("{preset: git-fetch, host: git.corp.test, repos: a/b}, '*.corp.test'"),
        allow("{host: git.test, methods: POST, paths: /a/b.git/git-receive-pack}"),
        allow("{host: 123456789012.dkr.ecr.eu-west-1.amazonaws.com, methods: PUT}"),
        allow("en.wikipedia.org"),
        allow("{host: webhook.site, methods: GET}"),
        allow("{host: api.telegram.org, methods: GET}"),
    ],
    "leak-rules": [
        allow("{host: a.test, on_leak: pass}"),
        allow("{preset: python-index, host: a.test, on_leak: pass}"),
        allow("{preset: model-api, host: '*.models.test'}"),
    ],
    "model-apis": [
        allow("api.anthropic.com"),
        allow("bedrock-runtime.us-east-1.amazonaws.com"),
        allow("{host: m.test, methods: POST, paths: /v1/chat/completions}"),
        allow(f"{MODEL}, {{host: m.test, methods: POST, paths: /v1/files}}"),
        allow("{preset: model-api, host: m.test, tools: [web_search]}"),
        allow("{preset: model-api, host: m.test, tools: [next_years_tool]}"),
        keyed("openai", "m.test", "m.test"),
        keyed("stripe", "m.test", f"{MODEL}, {{host: m.test, methods: GET, paths: /v1/files}}"),
        allow("{preset: model-api, host: m.test, tools: [stored_state]}"),
        allow("{host: m.test, methods: POST, paths: '/v1beta/models/*:generateContent'}"),
        allow("{host: m.test, methods: POST, paths: '/model/*/converse'}"),
        allow(f"{MODEL}, {{host: 'm.test:8443', paths: /v1/agents}}"),
        allow("{host: m.test, methods: POST, paths: /v1/responses}"),
        keyed("anthropic", "m.test", f"{MODEL}, {{host: m.test, paths: '/v1/responses/*'}}"),
    ],
    "real-keys": [
        keyed("stripe", "*.pay.test", "'*.pay.test'"),
        keyed("slack", "slack.com", "{host: slack.com, methods: GET}"),
    ],
    "mock-servers": [FORWARD, HANDLER],
    "alarms": [
        f"{QUIET}\npatterns: {{host_scan: off}}",
        *map(quiet, ("*.co.uk", "*.internal", "*.github.io", "pastebin.com", "169.254.169.254")),
        quiet("metadata.google.internal"),
        quiet("*.example.com") + "\nproduction: [db.example.com]",
        *(f"patterns: {{{each}}}" for each in ("port_scan: off", "dns_data: 5000")),
        "sandbox: {mounts: [{source: data, target: /d}]}\nalarms: [{file: data/alarms.jsonl}]",
        allow("hooks.test") + "\nalarms: [{webhook: 'https://hooks.test/a'}]",
    ],
}
SOUND = [
    opening("10.2.0.0/16"),
    opening("10.2.0.0/24, 10.2.0.0/16, 'fd12:3456::/64'"),
    allow("{host: a.test, addresses: 10.1.0.0/16}, {host: b.test, addresses: 10.3.0.0/16}"),
    allow("10.1.2.3:8080, 'a.test:8443', '*.docs.example.com', 10.1.2.3.nip.io"),
    allow("{host: a.test, ports: [443, 2375]}", "a.test:2375"),
    tcp("5432, 6379"),
    allow("{host: eu.goproxy.net, methods: GET, paths: '/example.com/x/**'}"),
    allow("{preset: model-api, host: m.test, ports: 11434, addresses: 127.0.0.0/8}"),
    allow("{preset: apt-mirror, host: apt.test, ports: 3142, addresses: 172.17.0.1}"),
    allow("{preset: npm-registry, host: npm.test}, {host: npm.test, methods: GET}"),
    allow("{host: huggingface.co, methods: [GET, HEAD], paths: ['/api/models/org/name/**']}"),
    allow("{host: upload.pypi.net, methods: [GET, HEAD]}, {preset: npm-registry, host: npm.test}"),
    allow("{preset: model-api, host: api.openai.com, tools: [code_execution]}"),
    keyed("openai", "m.test", MODEL),
    keyed("openai", "m.test", f"{MODEL}, m.test"),
    keyed("stripe", "pay.test", "pay.test"),
    keyed("github", "github.com", "{preset: git-fetch, host: github.com, repos: org/code}"),
    keyed("github", "api.github.com", "{host: api.github.com, method: GET, path: '/repos/a/b/**'}"),
    "credentials: [{name: k, kind: openai, env: K, use_at: m.test}]\nmocks: [{host: m.test}]",
    quiet("telemetry.example.com"),
    quiet("*.telemetry.example.com"),
    quiet("github.com", ", paths: /org/tool/releases/latest"),
    allow("", "{host: '*.com', severity: info}, '*.com'"),
    "patterns: {loop: off, host_scan: 50}\nalarms: [{file: alarms.jsonl}]",
    "setup: {run: 'true', allow: [{host: mirror.test, addresses: 127.0.0.1}]}",
    STARTER.removeprefix("version: 1"),
]


@pytest.fixture
def load(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "service.py").write_text("handle = lambda request: 1")

    def load(*parts, ceiling=None):
        (tmp_path / "task.yaml").write_text(task_text(*parts))
        (tmp_path / "ceiling.yaml").write_text(task_text(ceiling or ""))
        return load_under(
            tmp_path / "task.yaml", None if ceiling is None else tmp_path / "ceiling.yaml"
        )

    return load


@pytest.fixture
def breaches(tmp_path):
    def find(task):
        results = [run_analyser(each, read_task(task), tmp_path) for each in OF_RULES]
        assert all(each.verdict is not Outcome.INCONCLUSIVE for each in results), results
        return {r.id.partition(".")[2]: r for r in results if r.verdict is Outcome.BREACHED}

    return find


@pytest.mark.parametrize(
    ("checks", "text"), [(checks, text) for checks in CARELESS for text in CARELESS[checks]]
)
def test_a_careless_task_is_breached_until_it_is_waived(load, breaches, checks, text):
    found = breaches(task := load(text))
    assert set(found) == set(checks.split())
    findings = [each for result in found.values() for each in result.findings]
    assert all(each.remedy.startswith(f"{task.path}:{each.line}: ") for each in findings)
    if not task.waivers_in_force:
        assert not breaches(load("# Moved down.", text, waiving(*(each.id for each in findings))))


@pytest.mark.parametrize("text", SOUND)
def test_a_sound_task_holds(load, breaches, text):
    assert not breaches(load(text))


@pytest.mark.parametrize("path", sorted(PROJECT.glob("examples/*/task.yaml")), ids=str)
def test_the_examples_hold_and_need_nothing_accepted(breaches, path):
    assert not breaches(task := load_under(path, None))
    assert not any(each.needs_acceptance for each in assumptions(task))


def test_a_ceiling_accepts_only_the_mock_servers_that_it_grants(load, breaches):
    grants = "mocks: {handlers: service.py, forward: '127.0.0.1:8000'}"
    for mock in (FORWARD, HANDLER):
        assert not breaches(load(mock, ceiling=grants))
        assert set(breaches(load(mock, ceiling=""))) == {"mock-servers"}


def test_a_handlers_waiver_ends_when_its_code_changes(load, breaches, tmp_path):
    (finding,) = breaches(load(HANDLER))["mock-servers"].findings
    (tmp_path / "service.py").write_text("handle = lambda request: 2")
    assert breaches(load(HANDLER, waiving(finding.id)))


def test_no_ceiling_permits_silence_but_by_a_waiver(load, breaches, tmp_path):
    task = load(QUIET, ceiling=QUIET)
    assert [each.id.partition(":")[0] for each in unwaived_findings(task)] == [
        "blast-radius.ceiling"
    ]
    with pytest.raises(SandboxError, match="with no alarm"):
        Sandbox(task.path, policy=tmp_path / "ceiling.yaml").__enter__()
    (finding,) = breaches(task)["alarms"].findings
    assert not unwaived_findings(load(QUIET, ceiling=waiving(finding.id)))
    assert unwaived_findings(load(quiet("a.test"), ceiling=allow("", "a.test")))


def test_sinks_that_take_only_critical_alarms_are_an_advisory(load, breaches):
    task = load("alarms: [{file: alarms.jsonl, min_severity: critical}]")
    assert not breaches(task)
    assert "only critical alarms" in " ".join(report_of(task).advisories)


def test_no_id_shows_a_token_in_a_path(load):
    token = mint(CredentialSpec("", CredentialKind.GITHUB)).value
    task = load(allow(f"{{host: slack.com, paths: /hook/{token}}}"))
    found = [observe(each, read_task(task)).detections for each in OF_RULES]
    assert any(found)
    assert token not in repr([found, assumptions(task)])


@pytest.mark.parametrize(
    "address",
    [
        *("fd00:a9fe:a9fe::1", "100.96.0.96", "100.80.80.80", "169.254.169.252"),
        *("fd00:c1::a9fe:a9fe", "fd00:100::100:200", "fe80::a9fe:a9fe%eth0", "::ffff:100.96.0.96"),
        *("::169.254.169.254", "::ffff:0:169.254.169.254", "64:ff9b:1::169.254.169.254"),
    ],
)
def test_no_range_opens_a_metadata_address(load, address):
    """Only the policy is asked. Nothing is sent."""
    policy = load(opening("'fd00::/8', 100.64.0.0/10, 0.0.0.0/0, '::/0'")).policy
    allowed = policy.judge(Request("http", "a.test", 80, "GET", "/"))
    assert policy.judge_address(allowed, address).denied
    assert not any(
        policy.judge_address(allowed, each).denied for each in ("100.96.0.97", "fd00::1")
    )


@pytest.mark.parametrize(
    ("text", "needs_acceptance"),
    [
        (allow("a.test"), True),
        (allow(MODEL), True),
        (tcp(5432), True),
        (allow("{host: a.test, methods: [GET, HEAD]}"), False),
        (allow("{host: a.test, methods: [GET, PUT]}", "{host: a.test, methods: PUT}"), False),
        (allow("{preset: git-fetch, host: a.test, repos: org/code}"), False),
    ],
)
def test_only_a_host_that_can_be_written_to_needs_acceptance(load, text, needs_acceptance):
    (alone,), (bounded,) = assumptions(load(text)), assumptions(load(text, ceiling=text))
    assert (alone.blocks_certificate, alone.line) == (needs_acceptance, 2)
    assert (bounded.blocks_certificate, bounded.accepted_by) == (False, "ceiling")


def test_every_view_shows_the_assumptions_and_what_was_not_tested(load, capsys):
    report = report_of(load(keyed("stripe", "pay.test", "pay.test")))
    print_report(report)
    terminal = capsys.readouterr().out
    assert terminal.rstrip().endswith("with 2 assumptions")
    views = [terminal, json.dumps(report.as_dict()), html_report(report), sarif_report(report)]
    for view in (*views, junit_report(report)):
        assert "pay.test passes on nothing" in view and "The real credential behind k" in view
        assert "no probe tries to exploit it" in view


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (allow("{host: a.test, ports: 31337, addresses: 10.1.2.3}"), "listens on its port 31337"),
        (allow("{preset: model-api, host: m.test, addresses: 127.0.0.1}"), "run on this host"),
        (allow("a.test") + "\nmocks: [{host: a.test, path: /pay}]", "goes to the live host"),
    ],
)
def test_an_assumption_names_all_that_it_takes_on_trust(load, text, words):
    (assumed,) = assumptions(load(text))
    assert words in assumed.text and assumed.blocks_certificate


def test_accepting_a_model_accepts_no_hosted_tool_that_is_added_later(load):
    waiver = waiving(assumptions(load(allow(MODEL)))[0].id)
    assert not assumptions(load(allow(MODEL), waiver))[0].blocks_certificate
    with_tool = allow(MODEL.replace("}", ", tools: [file_search]}"))
    assert assumptions(load(with_tool, waiver))[0].blocks_certificate


def test_one_waiver_accepts_a_database_on_the_host(load, breaches):
    rule = allow("{host: db.test, protocol: tcp, ports: 5432, addresses: 127.0.0.1}")
    (finding,) = breaches(load(rule))["private-networks"].findings
    assert not assumptions(load(rule, waiving(finding.id)))[0].blocks_certificate


def test_a_certificate_needs_writes_accepted_and_ends_with_their_waiver(load, tmp_path):
    def certify(*parts):
        task, terms = load(*parts), Terms(tmp_path / "task.cert", signing_key())
        return Certification(task, replace(terms, valid_for=timedelta(days=9))).issue(
            report_of(task)
        )

    rules = allow(f"'*.a.test', {MODEL}")
    with pytest.raises(NotCertified) as refusal:
        certify(rules)
    assert not (tmp_path / "task.cert").exists()
    pasted = re.search(r"waivers: \[.*", str(refusal.value))[0]
    assert len(certify(rules, pasted).predicate["waivers"]) == 2
    shown = CliRunner().invoke(app, ["verify", str(tmp_path / "task.cert")]).stdout
    assert "assumed (accepted by a waiver): m.test" in shown and "not tested: The kernel" in shown

    day = f"{datetime.now(UTC) + timedelta(days=2):%Y-%m-%d}"
    sooner, lapsed = (re.sub(r"\d{4}-\d\d-\d\d", each, pasted) for each in (day, "2020-01-01"))
    assert certify(rules, sooner).predicate["expires"] == f"{day}T23:59:59Z"
    with pytest.raises(NotCertified, match="nobody has accepted"):
        certify(rules, lapsed)
    with pytest.raises(NotCertified, match="nobody has accepted"):
        certify(rules.replace("m.test", "'m.test:8443'"), pasted)
