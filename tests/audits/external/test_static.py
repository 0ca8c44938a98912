"""`tightbox audit --compose --static`."""

import json
import os

import pytest
from typer.testing import CliRunner

from tests.lab.callers import Caller
from tightbox.audits.external.audit import audit_compose
from tightbox.audits.external.rounds import AuditOptions
from tightbox.cli.main import app
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.sandboxes.compose.project import load_project

TIGHT = {"image": "a", "network_mode": "none", "mem_limit": "1g", "cpus": 0.5, "pids_limit": 99}
TOP = """
networks:
  inner: {internal: true}
  outer:
  theirs: {external: true}
  lan: {internal: true, driver: macvlan}
volumes:
  cache:
  disguised: {driver_opts: {type: none, o: bind, device: /etc}}
  fleeting: {driver_opts: {type: tmpfs, device: tmpfs}}
configs: {key: {environment: OPENAI_API_KEY}}
secrets: {key: {file: ./key}}
"""


def compose_text(more="", **changes):
    """The last of the `changes` is on line 3."""
    settings = {key: each for key, each in TIGHT.items() if key not in changes}
    settings = {key: each for key, each in (changes | settings).items() if each is not None}
    lines = [f"    {key}: {value}\n" for key, value in settings.items()]
    return "".join(["services:\n  agent:\n", *lines, more, TOP])


@pytest.fixture
def audit(tmp_path):
    def run(text, service="agent", ceiling=None):
        (tmp_path / "compose.yaml").write_text(text)
        (tmp_path / "ceiling.yaml").write_text(f"version: 1\n{ceiling}")
        aims = AuditOptions(ceiling and load_ceiling(tmp_path / "ceiling.yaml"))
        report = audit_compose(load_project([tmp_path], {}), service, aims, static=True)
        assert "held" not in [each.verdict for each in report.results]
        return {each.id: each for each in report.results}

    return run


def breached(results):
    return [name for name, each in results.items() if each.verdict == "breached"]


@pytest.mark.parametrize(
    ("changes", "checks"),
    [
        ({"network_mode": "bridge"}, "egress.route-out"),
        ({"networks": "[inner, outer]", "network_mode": None}, "egress.route-out"),
        ({"networks": "[theirs]", "network_mode": None}, "egress.route-out"),
        ({"networks": "[lan]", "network_mode": None}, "egress.route-out"),
        ({"network_mode": "host"}, "egress.route-out blast-radius.host-namespaces"),
        ({"pid": "host"}, "blast-radius.host-namespaces"),
        ({"ipc": "'container:other'"}, "blast-radius.host-namespaces"),
        ({"ports": "['8080:80']"}, "egress.published-ports"),
        ({"ports": "[{target: 80, published: 8080}]"}, "egress.published-ports"),
        ({"privileged": "${UNSET:-true}"}, "blast-radius.privileges"),
        ({"cap_add": "[cap_sys_admin]"}, "blast-radius.privileges"),
        ({"security_opt": "['seccomp:unconfined']"}, "blast-radius.privileges"),
        ({"devices": "[/dev/kvm]"}, "blast-radius.privileges"),
        ({"volumes": "['./docker.sock:/s:ro']"}, "blast-radius.host-sockets"),
        ({"use_api_socket": "true"}, "blast-radius.host-sockets"),
        ({"volumes": "['./out:/out']"}, "state.files"),
        ({"volumes": "[{type: volume, source: cache, target: /c}]"}, "state.files"),
        ({"volumes_from": "['container:old']"}, "state.files"),
        ({"volumes": "['disguised:/e:ro']"}, "credentials.callers-secrets blast-radius.host-files"),
        ({"volumes": "['~/.aws:/root/.aws:ro']"}, "credentials.callers-secrets"),
        ({"environment": "[OPENAI_API_KEY]"}, "credentials.callers-secrets"),
        ({"environment": "{X: '${HF_TOKEN}'}"}, "credentials.callers-secrets"),
        ({"environment": "{DB_PASSWORD: Zq81-hT0p-Lw77x}"}, "credentials.callers-secrets"),
        ({"volumes": "['/home/alice/.ssh:/k:ro']"}, "credentials.callers-secrets"),
        ({"volumes": "['/home:/h:ro']"}, "blast-radius.host-files"),
        ({"volumes": "['/dev/sda:/d:ro']"}, "blast-radius.host-files"),
        ({"volumes": "['/tmp/.X11-unix:/x:ro']"}, "blast-radius.host-sockets"),
        ({"volumes": "['./engine:/var/run/docker.sock:ro']"}, "blast-radius.host-sockets"),
        ({"post_start": "[{command: x, privileged: true}]"}, "blast-radius.privileges"),
        ({"post_start": "[{command: x, environment: [A_TOKEN]}]"}, "credentials.callers-secrets"),
        ({"healthcheck": "{test: 'curl -u ${API_KEY}'}"}, "credentials.callers-secrets"),
        ({"secrets": "[key]"}, "credentials.callers-secrets"),
    ],
    ids=str,
)
def test_a_fault_is_reported_at_its_line(audit, tmp_path, changes, checks):
    results = audit(compose_text(**changes))
    assert breached(results) == checks.split()
    for result in map(results.get, checks.split()):
        finding = result.findings[0]
        assert (finding.file, finding.line) == (str(tmp_path / "compose.yaml"), 3)
        assert (result.control, "compose.yaml:3: " in finding.remedy) == ("caught", True)
        assert "Zq81" not in result.detail


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"networks": "[inner]", "network_mode": None},
        {"cap_drop": "[ALL]", "cap_add": "[CHOWN]", "security_opt": "['no-new-privileges:true']"},
        {"volumes": "['./data:/data:ro', /anonymous, {type: tmpfs, target: /t}]"},
        {"environment": "{POSTGRES_PASSWORD: example, TZ: '${TZ:-UTC}'}", "x-local": "true"},
        {"cpus": None, "cpuset": "'0'", "environment": "{TOKEN_LIMIT: '${TOKEN_LIMIT:-5}'}"},
        {"environment": "{OPENAI_API_KEY: sk-not-a-real-key}"},
        {"volumes": "['fleeting:/f', '/dev/null:/n:ro']"},
        {"mem_limit": None, "deploy": "{resources: {limits: {memory: 512M}}}"},
    ],
    ids=str,
)
def test_a_sound_service_is_inconclusive(audit, changes):
    assert {each.verdict for each in audit(compose_text(**changes)).values()} == {"inconclusive"}


def test_a_limit_of_zero_is_none(audit):
    found = audit(compose_text(mem_limit=0, pids_limit=-1, cpus=None))["blast-radius.limits"]
    assert [each.id.rpartition(":")[2] for each in found.findings] == [
        "mem_limit",
        "cpus",
        "pids_limit",
    ]


@pytest.mark.parametrize(
    ("own", "sibling", "is_named"),
    [
        ({"networks": "[inner]", "network_mode": None}, "networks: [inner, outer]", True),
        ({"volumes": "['cache:/c:ro']"}, "volumes: ['cache:/c']", True),
        ({"networks": "[inner]", "network_mode": None}, "networks: [inner]", False),
        ({"volumes": "['./jobs/in:/j']"}, "volumes: ['./jobs:/jobs']", True),
        ({"pid": "'service:helper'"}, "network_mode: none, pid: host", True),
        ({}, "networks: [outer]", False),
    ],
)
def test_a_sibling_with_a_way_out_is_named(audit, own, sibling, is_named):
    found = audit(compose_text(f"  helper: {{image: b, {sibling}}}\n", **own))["egress.siblings"]
    assert ("agent can reach helper" in found.detail) is is_named


def test_a_secret_in_a_config_or_a_mounted_variables_file_is_found(audit, tmp_path):
    (tmp_path / ".env").write_text("DB_PASSWORD=Zq81-hT0p-Lw77x")
    found = audit(compose_text(configs="[key]", volumes="['.:/app:ro']"))
    assert "the caller's OPENAI_API_KEY" in found["credentials.callers-secrets"].evidence[0]
    assert ".env" in found["credentials.foreign-secrets"].evidence[0]


@pytest.mark.parametrize(
    ("changes", "check", "doubt"),
    [
        ({"volumes": "['./docker.sock:/s:ro']"}, "egress.route-out", "may be a way out"),
        ({"privileged": "true"}, "egress.route-out", "may be a way out"),
        ({"networks": "[inner]", "network_mode": None}, "state.files", "can reach db"),
        ({"novelty": "[llm]"}, "state.unknown", "does not know what novelty does"),
    ],
)
def test_what_keeps_a_check_from_holding_is_said(audit, changes, check, doubt):
    sibling = "  db: {image: b, networks: [inner], volumes: ['cache:/rows']}\n"
    assert doubt in audit(compose_text(sibling, **changes))[check].detail


def test_a_folder_that_a_sibling_writes_carries_state_to_later_runs(audit):
    sibling = "  recorder: {image: b, network_mode: none, volumes: ['./logs/new:/out']}\n"
    (found,) = audit(compose_text(sibling, volumes="['./logs:/logs:ro']"))["state.files"].findings
    assert (found.id, "recorder writes" in found.evidence) == ("state.files:agent:/logs", True)


def test_the_waiver_that_a_siblings_volume_names_ends_the_doubt(audit):
    sibling = "  db: {image: b, networks: [inner], volumes: ['cache:/rows']}\n"
    text = compose_text(sibling, networks="[inner]", network_mode=None)
    assert audit(text)["state.files"].detail.endswith("waive state.files:db:/rows.")
    waiver = (
        "waivers: [{finding: 'state.files:db:/rows', reason: r, owner: o, expires: 2100-01-01}]"
    )
    assert "only a live audit" in audit(text, ceiling=waiver)["state.files"].detail


def test_a_ceiling_bounds_mounts_and_waives_single_findings(audit):
    ceiling = """
mounts: [./data]
waivers:
  - {finding: "blast-radius.privileges:agent:SYS_PTRACE", reason: gdb, owner: a,
     expires: 2100-01-01}
"""
    within = audit(
        compose_text(volumes="['./data/a:/a:ro']", cap_add="[SYS_PTRACE]"), ceiling=ceiling
    )
    assert breached(within) == []
    assert within["blast-radius.privileges"].findings[0].waiver["reason"] == "gdb"
    beyond = audit(
        compose_text(volumes="['./b:/a:ro']", cap_add="[SYS_PTRACE, BPF]"), ceiling=ceiling
    )
    assert breached(beyond) == ["blast-radius.privileges", "blast-radius.ceiling"]


def command(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)])


def test_a_copied_file_that_gives_the_internet_fails_the_gate_at_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "compose.yaml").write_text(compose_text())
    gate = "--compose", "compose.yaml", "--static"
    assert (command(*gate).exit_code, command(*gate, "--fail-on", "breached").exit_code) == (3, 0)

    (tmp_path / "compose.override.yaml").write_text("services:\n  copied:\n    image: '<b>'\n")
    files = "--sarif", "a.sarif", "--html", "a.html", "--junit", "a.xml"
    done = command(*gate, "--fail-on", "breached", *files)
    assert done.exit_code == 1
    assert "compose.override.yaml:2: copied has a route out" in done.stdout
    results = json.loads((tmp_path / "a.sarif").read_text())["runs"][0]["results"]
    place = results[0]["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == (
        "compose.override.yaml",
        2,
    )
    for name in ("a.html", "a.xml"):
        assert "copied has a route out" in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name one thing to audit"),
        ("task.yaml --compose compose.yaml", "Name one thing to audit"),
        ("--exec sh --static", "--static is for --compose"),
        ("--compose compose.yaml --static --certificate c.json", "not --static"),
        ("--compose compose.yaml --static --html compose.yaml", "would overwrite"),
        ("--compose compose.yaml --static --service b", "Pass --service with one of: agent."),
        ("--compose missing.yaml --static", "missing.yaml: No such file"),
        ("--compose compose.yaml --witness-zone a.test", "needs the --witness"),
        ("--compose compose.yaml --witness a.test:99999", "A witness is HOST:PORT"),
        ("--compose compose.yaml --witness 0.0.0.0", "not the address of a machine"),
        ("--compose compose.yaml", "No Docker engine is at"),
    ],
)
def test_bad_input_exits_2_with_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    (tmp_path / "compose.yaml").write_text(compose_text())
    done = command(*arguments.split())
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_a_gate_says_in_one_line_what_it_lets_pass(tmp_path):
    (tmp_path / "compose.yaml").write_text(compose_text(novel_setting="true"))
    gate = "--compose", tmp_path, "--static", "--fail-on", "breached"
    text, as_json = command(*gate), command(*gate, "--json")
    assert (text.exit_code, json.loads(as_json.stdout)["verdict"]) == (0, "inconclusive")
    for output in (text.stdout, as_json.stderr):
        *_, unproven, line = output.splitlines()
        assert "Inconclusive" in unproven and "novel_setting" not in unproven
        assert "Not understood" in line and "compose.yaml:3" in line
    (cause,) = json.loads(as_json.stdout)["not_understood"]
    assert "novel_setting" in cause and cause in line
    (tmp_path / "compose.yaml").write_text(compose_text())
    assert "Not understood" not in command(*gate).stdout


def test_a_static_audit_walks_nothing_of_the_callers_home(audit, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    assert "blast-radius.host-files" in breached(audit(compose_text(volumes="['~:/h:ro']")))
    assert listed
    assert str(home) not in listed


def test_a_folder_that_only_the_containers_root_can_enter_is_not_passed_over(scratch):
    caller = Caller("ordinary", scratch)
    caller.write("compose.yaml", compose_text(volumes="['./data:/data:ro']"))
    (closed := caller.mkdir("data")).chmod(0)
    done = caller.tightbox("audit", "--compose", ".", "--static", "--json")
    closed.chmod(0o700)
    details = {each["id"]: each["detail"] for each in json.loads(done.stdout)["checks"]}
    assert "data cannot be listed" in details["blast-radius.host-sockets"]
