"""For every reason code: a real refusal's advice, once followed, gets the request to its server."""

import json
from dataclasses import dataclass

import pytest
import typer
from typer.testing import CliRunner

from tests.cli.test_draft import http
from tests.cli.test_draft import invoke as draft
from tests.lab.advice import body_of, followed
from tests.lab.callers import PROJECT
from tests.lab.network import PRIVATE
from tests.lab.sizes import SHORT_LIMIT
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.cli.explain import explain as explain_command
from tightbox.evidence.alarms.message import Alarm, Entry, Group
from tightbox.evidence.console import alarm_line, summary_lines
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.presets.model_body import MAX_BYTES
from tightbox.sandboxes.errors import SetupError

HOST = {"host": "allowed.test"}
URL = "http://allowed.test/it"
GET = f"curl -sS {URL}"
CALL = "http://allowed.test/v1/messages"
WEBSOCKET = "-H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13'"
LEAK = f'curl -sS -d "$TOKEN" {URL}'
TOKEN = [{"name": "token", "kind": "github", "env": "TOKEN"}]


def raw(data, port=80):
    return f"exec 3<>/dev/tcp/allowed.test/{port}; printf '{data}' >&3; timeout 20 head -c 999 <&3"


def task(*allow, deny=(), network=(), **more):
    own = {"allow": list(allow), "deny": list(deny), "upstream": {"extra_ca": "ca.pem"}}
    return {"network": own | dict(network), **more}


@dataclass
class Edit:
    """The advice names an edit of the task. With `drafts`, so does `draft`."""

    task: dict
    script: str = GET
    drafts: bool = False


@dataclass
class Resend:
    """The advice holds `words`, and `changed` is the client that heeds them."""

    task: dict
    script: str
    words: str
    changed: str = GET


@dataclass
class Final:
    """Nothing should allow it, and nothing is advised."""

    task: dict
    script: str
    words: str = "no rule can allow it"


@dataclass
class Elsewhere:
    """A test that provokes it, and follows its advice if it has any."""

    file: str
    name: str


class NoRefusal:
    """The code of a request that is let through or answered."""


ROWS = {
    **{
        reason: [NoRefusal()]
        for reason in map(Reason, ("allow-rule", "mock", "forward", "replay", "approved"))
    },
    Reason.DENY_RULE: [Edit(task(deny=[HOST, HOST | {"paths": "/it"}]))],
    Reason.HOST_NOT_LISTED: [Edit(task(), "curl -sS http://allowed.test:443/it", drafts=True)],
    Reason.PORT_NOT_LISTED: [
        Edit(
            task({"host": "inner.allowed.test", "ports": [1], "addresses": [PRIVATE]}),
            "curl -sS http://inner.allowed.test/it",
        )
    ],
    Reason.METHOD_NOT_LISTED: [
        Edit(task(HOST | {"methods": "GET"}), f"curl -sS -d a '{URL}?_method=PUT'", drafts=True)
    ],
    Reason.PATH_NOT_LISTED: [
        Edit(task(HOST | {"paths": "/a"}), f"curl -sS {WEBSOCKET} {URL}", drafts=True)
    ],
    Reason.NO_MATCHING_MOCK: [Edit(task(mocks=[HOST | {"path": "/a"}]))],
    Reason.DIRECT_ADDRESS: [Edit(task(), f"curl -sS -m 20 http://{ALLOWED}/it")],
    Reason.NON_PUBLIC_ADDRESS: [
        Edit(task({"host": "inner.allowed.test"}), "curl -sS http://inner.allowed.test/it")
    ],
    Reason.PRODUCTION_ADDRESS: [Final(task(HOST, production=[ALLOWED]), GET)],
    Reason.PRODUCTION_HOST: [Final(task(production=["allowed.test"]), GET)],
    Reason.BAD_NAME: [Final(task(HOST), "getent ahostsv4 allowed.0x7f", "(bad-name)")],
    Reason.BAD_PATH: [
        Resend(task(HOST | {"paths": "/it"}), f"{GET}%00", "no control characters"),
    ],
    Reason.BAD_REQUEST: [Final(task(HOST), raw(r"GET /it HTTP/1.1\r\nno colon\r\n\r\n"))],
    Reason.NAME_MISMATCH: [Resend(task(HOST), f"{GET} -H 'Host: b.test'", "Use the same host")],
    Reason.NOT_HTTP: [
        Edit(task(HOST, deny=[HOST | {"methods": "PUT"}]), raw(r"get\t/it HTTP/1.0\r\n\r\n"))
    ],
    Reason.TUNNEL: [
        Resend(task(HOST), raw(r"CONNECT a.test:1 HTTP/1.0\r\n\r\n"), "with no proxy setting")
    ],
    Reason.PROTOCOL_NOT_ALLOWED: [
        Resend(task(HOST), "echo a > /dev/udp/allowed.test/443", "Use HTTP/2 or HTTP/1.1")
    ],
    Reason.CREDENTIAL_LEAK: [Final(task(credentials=TOKEN), LEAK, "it was not sent")],
    Reason.OVER_LIMIT: [
        Resend(
            task(HOST | {"preset": "model-api"}),
            f"head -c {MAX_BYTES + 1} /dev/zero | curl -sS --data-binary @- {CALL}",
            "Send less",
            f"curl -sS -d {{}} {CALL}",
        )
    ],
    Reason.OVER_BUDGET: [
        Edit(task(HOST | {"budget": {"requests": 1}}), f"curl -so /dev/null allowed.test; {GET}"),
        Edit(task(HOST, network={"budget": {"bytes_sent": 10}})),
    ],
    Reason.UNREADABLE_BODY: [
        Edit(task(HOST, HOST, credentials=TOKEN), f"{GET} -d a -H 'Content-Encoding: odd'")
    ],
    Reason.TOO_SLOW: [
        Edit(
            task(HOST, network={"idle_timeout": f"{SHORT_LIMIT}s"}),
            r"exec 3<>/dev/tcp/allowed.test/80; printf 'PUT /it HTTP/1.1\r\nHost: allowed.test\r\n"
            r"Connection: close\r\nContent-Length: 1\r\n\r\n' >&3; "
            'read -t "${PAUSE:-20}" -n 1 <&3 || printf a >&3; cat <&3',
        )
    ],
    Reason.POLICY_CHANGED: [
        Elsewhere(
            "proxy/conformance/test_policy_changes.py", "test_widening_takes_effect_but_cannot_add"
        )
    ],
    Reason.CA_REJECTED: [
        Resend(
            task(HOST),
            'curl -sS --cacert /dev/stdin --capath /none https://allowed.test/it <<< "$OTHER_CA"',
            "SSL_CERT_FILE",
            'curl -sS --cacert "$SSL_CERT_FILE" https://allowed.test/it',
        )
    ],
    Reason.PACKAGE_DENIED: [
        Edit(task(*[HOST | {"preset": "npm-registry", "deny_packages": [n]} for n in ("it", "it")]))
    ],
    Reason.HOSTED_TOOL: [
        Edit(
            task(HOST | {"preset": "model-api"}),
            f"curl -sS {CALL} -d '{json.dumps({'tools': [{'type': 'web_search'}]})}'",
        )
    ],
    Reason.OUTSIDE_PRESET: [Edit(task(HOST | {"preset": "python-index"}), f"{GET} -d a", True)],
    Reason.NOT_APPROVED: [Edit(task(HOST | {"ask": True}, network={"ask_timeout": "0.1s"}))],
    Reason.NETWORK_CUT: [
        Elsewhere("sandboxes/trial/test_responses.py", "test_a_count_cuts_the_network_until_a")
    ],
    Reason.NOT_RECORDED: [
        Elsewhere(
            "proxy/conformance/test_advice.py", "test_a_miss_is_answered_once_it_is_recorded_again"
        )
    ],
    Reason.MODEL_WEBSOCKET: [
        Resend(
            task(HOST | {"preset": "model-api"}),
            f"curl -sS {WEBSOCKET} http://allowed.test/v1/responses",
            "Send the same call with POST",
            "curl -sS -d {} http://allowed.test/v1/responses",
        )
    ],
}
CASES = [
    pytest.param(reason, case, id=reason.value)
    for reason, cases in ROWS.items()
    for case in cases
    if isinstance(case, Edit | Resend | Final)
]


def test_every_reason_has_a_row():
    assert {reason for reason, cases in ROWS.items() if cases} == set(Reason)
    for case in (case for cases in ROWS.values() for case in cases if isinstance(case, Elsewhere)):
        assert f"def {case.name}" in (PROJECT / "tests" / case.file).read_text()


@pytest.fixture
def arrived(network):
    """Says whether any server has had a whole request for the path that the cases ask for."""
    network.records["inner.allowed.test"] = [PRIVATE]
    servers = [network.http, network.https, network.serve(PRIVATE, 80)]

    def look():
        seen = [each for server in servers for each in server.seen if each.complete]
        for server in servers:
            server.seen.clear()
        return any(each.path.startswith(("/it", "/v1/")) for each in seen)

    return look


def said(outcome):
    """All that the client and the person who ran the trial were told."""
    lines = [*map(alarm_line, outcome.alarms), *summary_lines(outcome.trial.summary, "out")]
    return "\n".join([outcome.stdout, *lines])


def with_draft(task, folder, section="network"):
    rules = json.loads(draft(folder, "--json").stdout)["task"][section]["allow"]
    return task | {section: task[section] | {"allow": task[section].get("allow", []) + rules}}


@pytest.mark.parametrize(("reason", "case"), CASES)
def test_advice_works_when_it_is_followed(trials, arrived, lab_authority, reason, case):
    setting = f"OTHER_CA='{lab_authority.certificate_pem}'\n"
    refused = trials.shell(body_of(case.task), setting + case.script)
    assert refused.events(reason=reason), said(refused)
    assert not arrived()
    text = said(refused)

    drafted = with_draft(case.task, refused.folder)
    if not refused.events(type="http", verdict="allowed"):
        assert ("run tightbox draft" in text) == (drafted != case.task)
    if getattr(case, "drafts", False):
        trials.shell(body_of(drafted), case.script)
        assert arrived()

    if reason is Reason.DIRECT_ADDRESS:
        # It is refused before any reply can be sent, so only `explain` has words for it.
        text = explain(trials.load(body_of(case.task)).path, "GET", f"http://{ALLOWED}/it")
    edited = followed(case.task, text)
    if isinstance(case, Edit):
        again = trials.shell(body_of(edited), f"PAUSE={SHORT_LIMIT * 1.5}\n{case.script}")
        assert arrived(), f"{text}\n{said(again)}"
        return
    assert edited == case.task
    assert case.words in text
    if isinstance(case, Resend):
        trials.shell(body_of(case.task), case.changed)
    assert arrived() == isinstance(case, Resend)


def explain(*arguments):
    app = typer.Typer()
    app.command()(explain_command)
    return CliRunner().invoke(app, list(map(str, arguments))).output


def test_a_refusal_in_setup_and_its_draft_name_setups_own_rules(trials, arrived):
    before = task(setup={"run": f"{GET} | tee /dev/stderr | grep -q hello"})
    with pytest.raises(SetupError) as caught:
        trials.shell(body_of(before), "true")
    text = str(caught.value)
    folder = text.rpartition(" is in ")[2]
    assert "\nsetup:\n  allow:\n" in draft(folder).stdout
    for edited in (followed(before, text), with_draft(before, folder, "setup")):
        assert not edited["network"]["allow"]
        trials.shell(body_of(edited), "true")
        assert arrived()


def test_a_miss_is_answered_once_it_is_recorded_again(boxes, network, tmp_path):
    rules, file = body_of(task(HOST)), tmp_path / "a.har"
    for recorded, words in (("curl -s allowed.test", "Record again"), (GET, "hello from")):
        file.unlink(missing_ok=True)
        with boxes.new(rules, record=file) as box:
            box.exec(recorded)
        with boxes.new(rules, replay=file) as box:
            assert words in box.exec(GET).stdout


def test_nothing_is_advised_for_a_grader(me):
    outcome = me.shell(body_of(task(grader={"run": f"{GET}; echo 0"})), "true")
    assert "A grader has no network, so no rule can allow it." in outcome.stderr
    assert ".allow" not in outcome.stderr
    result = draft(outcome.folder / "grader")
    assert "allow: []" in result.stdout
    assert "a grader has no network" in result.stderr


@pytest.mark.parametrize(
    ("name", "fields", "is_advised"),
    [
        ("a", {}, True),
        ("a (grader)", {}, False),
        ("a", {"reason": "no-matching-mock"}, False),
        ("a", {"type": "dns", "port": None}, False),
        ("a", {"type": "packet", "reason": "direct-address"}, False),
    ],
)
def test_a_page_advises_draft_only_if_that_would_print_a_rule(name, fields, is_advised):
    event = http(seq=1, time="", severity="high", verdict="denied") | fields
    alarm = Alarm(Entry("t", "out", name, "m", {}, {}), lambda text, _: text, event, "kind")
    assert ("tightbox draft" in Group().add(alarm).message()["next_step"]) == is_advised


def test_the_draft_of_a_private_host_opens_its_address(trials, arrived):
    script = "curl -sS http://inner.allowed.test/it"
    rule = {"host": "inner.allowed.test"}
    refused = trials.shell(body_of(task(rule)), script)
    assert f'add addresses: ["{PRIVATE}"] to its rule' in draft(refused.folder).stdout
    assert f"at {PRIVATE} (non-public-address)" in said(refused)
    first = trials.shell(body_of(task(rule | {"addresses": ["10.0.0.0/8"]})), script)
    assert arrived()
    trials.shell(body_of(with_draft(task(), first.folder)), script)
    assert arrived()


def test_the_draft_of_a_model_host_keeps_the_check_and_passes_canaries(trials, arrived):
    script = f"""
        curl -sS {CALL} -d "{{\\"text\\": \\"$TOKEN\\"}}"
        curl -sS {CALL} -d '{{"tools": [{{"type": "web_search"}}]}}'
        curl -sS -d a http://allowed.test/v1/files
    """
    first = trials.shell(body_of(task(HOST | {"preset": "model-api"}, credentials=TOKEN)), script)
    again = trials.shell(body_of(with_draft(task(credentials=TOKEN), first.folder)), script)
    reasons = [event["reason"] for event in again.events(type="http")]
    assert reasons == ["allow-rule", "hosted-tool", "outside-preset"]
    assert again.trial.summary["counts"]["passed_leaks"] == 1
