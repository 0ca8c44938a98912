"""What the Compose reader takes for a fault, for harmless, and for beyond its judgement."""

import json
import secrets

import pytest
from typer.testing import CliRunner

from tightbox.audits.external.audit import audit_compose
from tightbox.audits.readers.compose import read_service
from tightbox.audits.readers.compose_service import Service
from tightbox.audits.readers.seccomp import compare_with_default
from tightbox.cli.main import app
from tightbox.sandboxes.compose import schema
from tightbox.sandboxes.compose.project import load_project

EVERYTHING = "blast-radius credentials egress observation state"
INSIDE = "networks: [inner]"
PRIVILEGES = "blast-radius.privileges"
HOST_FILES = "blast-radius.host-files"


def compose_text(settings, top="", sibling=None):
    network = "" if "networks:" in settings else "network_mode: none, "
    limits = "image: a, mem_limit: 1g, cpus: 1, pids_limit: 99"
    lines = ["services:", f"  agent: {{{limits}, {network}{settings}}}"]
    lines += [f"  other: {{{sibling}}}"] if sibling else []
    lines += [top, "" if "networks:" in top else "networks: {inner: {internal: true}}"]
    return "\n".join(lines)


@pytest.fixture
def judge(tmp_path):
    def run(*parts, environment=None):
        """The checks that are breached, and the properties that something unknown bears on."""
        (tmp_path / "compose.yaml").write_text(compose_text(*parts))
        project = load_project([tmp_path], environment or {})
        results = audit_compose(project, "agent", static=True).results
        for finding in (each for result in results for each in result.findings):
            assert finding.file and finding.line
        doubted = [each for each in results if each.id.endswith(".unknown")]
        assert all("compose.yaml:" in each.detail for each in doubted)
        breached = sorted(each.id for each in results if each.verdict == "breached")
        return " ".join(breached), " ".join(sorted(each.id.partition(".")[0] for each in doubted))

    return run


def volume(options, mode="ro"):
    return f"volumes: ['data:/d:{mode}']", f"volumes: {{data: {options}}}"


def inner(options):
    return INSIDE, f"networks: {{inner: {{internal: true, {options}}}}}"


def bridge(option):
    return inner(f"driver_opts: {{com.docker.network.bridge.{option}}}")


def rows(table):
    return [(each if isinstance(each, tuple) else (each,), result) for each, result in table]


OVERLAY = "{driver_opts: {type: overlay, device: overlay, o: '%s'}}"
FAULTS = [
    (volume(OVERLAY % "lowerdir=/etc:/srv"), HOST_FILES),
    (volume(OVERLAY % "lowerdir=/opt/none,upperdir=/opt/up,workdir=/opt/w", "rw"), "state.files"),
    (volume("{driver_opts: {type: none, o: 'rbind,ro', device: /root}}", "rw"), HOST_FILES),
    (volume("{driver_opts: {type: ext4, device: /dev/sdz1}}"), HOST_FILES),
    (volume("{driver_opts: {type: proc, device: proc}}"), "blast-radius.host-processes"),
    (volume("{driver_opts: {type: nfs, o: addr=192.0.2.1, device: ':/x'}}"), "egress.route-out"),
    (volume("{driver_opts: {type: cifs, device: //a.test/x}}"), "state.files"),
    (volume("{external: true}"), "state.files"),
    (volume("{driver: sshfs}"), "state.files"),
    (
        "logging: {driver: syslog, options: {syslog-address: 'udp://a.test:514'}}",
        "egress.route-out",
    ),
    ("logging: {driver: awslogs}", "egress.route-out"),
    ("runtime: nvidia", PRIVILEGES),
    ("sysctls: [net.ipv4.ip_forward=1]", PRIVILEGES),
    ("sysctls: {vm.overcommit_memory: 1}", PRIVILEGES),
    ("group_add: [docker]", PRIVILEGES),
    ("group_add: [6]", PRIVILEGES),
    ("cgroup_parent: system.slice", PRIVILEGES),
    ("security_opt: ['systempaths=unconfined']", PRIVILEGES),
    ("security_opt: ['label:type:spc_t']", PRIVILEGES),
    ("oom_kill_disable: true", "blast-radius.limits"),
    ("oom_score_adj: -1000", "blast-radius.limits"),
    ("memswap_limit: -1", "blast-radius.limits"),
    (f"{INSIDE}, extra_hosts: ['host.docker.internal:host-gateway']", "egress.route-out"),
    (f"{INSIDE}, extra_hosts: {{h: host-gateway}}", "egress.route-out"),
    (f"{INSIDE}, dns: 192.0.2.53", "egress.route-out"),
    (bridge("gateway_mode_ipv4: routed"), "egress.published-ports"),
    (("models: [llm]", "models: {llm: {model: ai/a}}"), "egress.route-out"),
    ("pre_start: [{command: x, privileged: true}]", PRIVILEGES),
    ("pre_stop: [{command: x, environment: {A: '${HF_TOKEN}'}}]", "credentials.callers-secrets"),
    ("develop: {watch: [{path: /etc, action: sync, target: /e}]}", HOST_FILES),
    (
        "develop: {watch: [{path: a, action: sync+exec, target: /a, "
        "exec: {command: x, privileged: true}}]}",
        PRIVILEGES,
    ),
    ("build: {context: /}", HOST_FILES),
    ("build: {additional_contexts: [h=/etc]}", HOST_FILES),
    ("build: {args: [NPM_TOKEN]}", "credentials.callers-secrets"),
    ("build: {ssh: [default]}", "credentials.callers-secrets"),
    (("build: {secrets: [a]}", "secrets: {a: {file: a}}"), "credentials.callers-secrets"),
    ("build: {entitlements: [security.insecure]}", PRIVILEGES),
    (
        ("secrets: [a]", "secrets: {a: {file: /run/docker.sock.d/a.sock}}"),
        "blast-radius.host-sockets",
    ),
    ("volumes: ['/run/absent-daemon:/d:ro']", "blast-radius.host-sockets"),
    ("credential_spec: {file: a.json}", "credentials.callers-secrets"),
    (("volumes_from: [other]", "", "image: b, volumes: ['/etc:/e:ro']"), HOST_FILES),
]


@pytest.mark.parametrize(("parts", "check"), rows(FAULTS), ids=str)
def test_a_fault_is_breached(judge, parts, check):
    assert check in judge(*parts)[0].split()


UNKNOWNS = [
    ("novelty: 1", EVERYTHING),
    ("deploy: {novelty: 1}", EVERYTHING),
    ("logging: {driver: '${DRIVER}'}", EVERYTHING),
    ("cgroup_parent: '${SLICE}'", EVERYTHING),
    (f"{INSIDE}, extra_hosts: ['h:${{ADDRESS}}']", EVERYTHING),
    (inner("driver: '${DRIVER}'"), EVERYTHING),
    (volume("{driver: '${DRIVER}'}"), EVERYTHING),
    (volume("{driver_opts: {type: none, o: bind, device: '${TOP}/data'}}"), EVERYTHING),
    (("configs: [c]", "configs: {c: {file: '${TOP}/c'}}"), EVERYTHING),
    ("pre_start: [{command: x, volumes: ['/:/h']}]", EVERYTHING),
    ("volumes: [{type: tmpfs, target: /t, novelty: 1}]", EVERYTHING),
    (("init: true", "novelties: {a: 1}"), EVERYTHING),
    (inner("novelty: 1"), EVERYTHING),
    (volume("{driver_opts: {type: fuse, device: a}}"), EVERYTHING),
    (volume(OVERLAY % "lowerdir+=/etc"), "blast-radius credentials state"),
    (volume("{name: results}"), "credentials state"),
    ("volumes: [{type: image, source: b, target: /b}]", "blast-radius credentials state"),
    ("volumes: ['./a:/a:ro,rslave']", "blast-radius credentials state"),
    ("volumes: ['./${SAMPLE}/a:/a:ro']", EVERYTHING),
    ("pid: '${PID_MODE}'", EVERYTHING),
    ("logging: {driver: loki}", "egress"),
    ("logging: {options: {syslog-address: 'udp://a.test'}}", "egress"),
    ("security_opt: ['apparmor=mine']", "blast-radius"),
    ("security_opt: ['seccomp=./missing.json']", "blast-radius"),
    ("userns_mode: keep-id", "blast-radius"),
    ("annotations: {dev.gvisor.flag.network: host}", "blast-radius"),
    ("ulimits: {rtprio: 99}", "blast-radius"),
    ("sysctls: [net.ipv6.conf.all.accept_ra=2]", "blast-radius egress"),
    (bridge("name: br0"), "egress"),
    (inner("ipam: {driver: dhcp}"), "egress"),
    (inner("name: shared"), "egress state"),
    (f"{INSIDE}, external_links: [db]", "egress state"),
    ("volumes: [/v], pre_start: [{image: b}]", "credentials state"),
    (("configs: [a]", "configs: {a: {external: true}}"), "credentials"),
    (("depends_on: [other]", "", "provider: {type: cloud}"), EVERYTHING),
    ((INSIDE, "", f"image: b, {INSIDE}, logging: {{driver: loki}}"), "egress"),
]


@pytest.mark.parametrize(("parts", "properties"), rows(UNKNOWNS), ids=str)
def test_what_is_not_understood_keeps_properties_from_holding(judge, parts, properties):
    assert judge(*parts) == ("", properties)


SOUND = [
    "init: true, command: tail -f /dev/null, x-local: true, stop_grace_period: 1s, tty: true",
    "build: {context: ., dockerfile: Dockerfile, args: {PYTHON: '3.12'}, network: host}",
    "working_dir: /w, user: '1000', shm_size: 1g, platform: linux/amd64, pull_policy: never",
    "tmpfs: ['/t:size=1m'], read_only: true, cap_drop: [ALL], ulimits: {nofile: 1024}",
    "security_opt: [no-new-privileges, 'seccomp=builtin', 'apparmor:docker-default']",
    "runtime: runsc, ipc: private, cgroup: private, oom_score_adj: 500, labels: [a=b]",
    "logging: {driver: json-file, options: {max-size: 1m}}, restart: unless-stopped",
    "sysctls: [net.ipv6.conf.all.disable_ipv6=1, net.ipv4.ip_forward=0]",
    "environment: {OPENAI_API_KEY: sk-not-a-real-key, TASK: '${SAMPLE_METADATA_TASK}'}",
    "pre_start: [{command: [migrate]}], post_start: [{command: warm, user: root}]",
    "volumes: ['${DATA:-./data}:/d:ro,z'], extra_hosts: ['h:host-gateway'], dns: 192.0.2.53",
    f"{INSIDE}, extra_hosts: ['example.com:127.0.0.1'], dns: 127.0.0.1",
    volume("{driver_opts: {type: tmpfs, device: tmpfs, o: 'size=64m,uid=1000'}}", "rw"),
    inner("name: '${COMPOSE_PROJECT_NAME}-inner', ipam: {config: [{subnet: 10.9.0.0/24}]}"),
    bridge("gateway_mode_ipv4: isolated"),
    (
        f"{INSIDE}, depends_on: {{other: {{condition: service_healthy}}}}, dns: 10.9.0.2",
        "",
        "image: b, networks: {inner: {ipv4_address: 10.9.0.2}}, expose: [5432], "
        "environment: {POSTGRES_PASSWORD: postgres}, healthcheck: {test: pg_isready, retries: 5}",
    ),
    ("init: true", "", "image: b, network_mode: none, novelty: 1"),
]


@pytest.mark.parametrize("parts", [parts for parts, _ in rows((e, 0) for e in SOUND)], ids=str)
def test_a_sound_file_has_no_breach_and_nothing_unknown(judge, parts):
    assert judge(*parts) == ("", "")


def test_every_key_of_a_service_is_judged_or_known_to_be_harmless(tmp_path):
    keys = sorted(schema.SERVICE.keys() - {"image", "extends"})
    text = "services:\n  agent:\n    image: a\n" + "".join(f"    {key}:\n" for key in keys)
    (tmp_path / "compose.yaml").write_text(text)
    unknowns = read_service(Service(load_project([tmp_path], {}), "agent")).unknowns
    assert ["what provider does" in each.cause for each in unknowns] == [True]


def test_a_secret_in_an_env_file_is_found_at_its_line(judge, tmp_path):
    (tmp_path / "a.env").write_text(f"A=1\nDB_PASSWORD=Z9{secrets.token_urlsafe(15)}\n")
    assert "credentials.callers-secrets" in judge("env_file: a.env")[0]


def allowing(*names, **more):
    rule = {"names": list(names), "action": "SCMP_ACT_ALLOW", **more}
    return {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [rule]}


def first_is(op, value):
    return [{"index": 0, "value": value, "op": f"SCMP_CMP_{op}"}]


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({"defaultAction": "SCMP_ACT_ALLOW"}, (PRIVILEGES, "")),
        ({}, (PRIVILEGES, "")),
        (allowing("read", "unshare"), (PRIVILEGES, "")),
        (allowing("read", "chown32", "chroot"), ("", "")),
        (allowing("a_future_call"), ("", "blast-radius")),
        (allowing("read") | {"Syscalls": []}, ("", "blast-radius")),
        (allowing("read") | {"defaultAction": "SCMP_ACT_NOTIFY"}, ("", "blast-radius")),
        (["read"], ("", "blast-radius")),
    ],
    ids=str,
)
def test_a_seccomp_profile_is_read(judge, tmp_path, profile, expected):
    (tmp_path / "p.json").write_text(json.dumps(profile))
    assert judge("security_opt: ['seccomp=./p.json']") == expected


@pytest.mark.parametrize(
    ("profile", "is_weaker"),
    [
        (allowing("clone"), True),
        (allowing("clone", args=first_is("MASKED_EQ", 0x7E020000)), False),
        (allowing("clone", args=first_is("MASKED_EQ", 0x6E020000)), True),
        (allowing("socket"), True),
        (allowing("socket", args=first_is("NE", 40)), False),
        (allowing("socket", args=first_is("NE", 40) + first_is("NE", 38)), True),
        (allowing("personality", args=first_is("EQ", 0x40000)), True),
        (allowing("mount", includes={"caps": ["CAP_SYS_ADMIN"]}), False),
        (allowing("mount", includes={"caps": ["CAP_CHOWN"]}), True),
        (allowing("clone", includes={"arches": ["s390x"]}), False),
        (allowing("keyctl", action="SCMP_ACT_LOG"), True),
    ],
    ids=str,
)
def test_a_seccomp_rule_is_compared_with_the_default(profile, is_weaker):
    assert bool(compare_with_default(json.dumps(profile), {"CHOWN"}).weaker) is is_weaker


@pytest.mark.parametrize(
    ("faulty", "arguments", "code"),
    [
        ("prod.yaml", ".", 1),
        ("prod.yaml", "compose.yaml", 1),
        ("compose.yaml", "compose.yaml", 1),
        ("compose.yaml", ".", 0),
        ("prod.yaml", "compose.yaml --no-override", 0),
        ("compose.yaml", "compose.yaml --no-override", 1),
    ],
)
def test_the_files_that_compose_file_names_are_judged(
    tmp_path, monkeypatch, faulty, arguments, code
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("COMPOSE_FILE=prod.yaml\n")
    for name in ("compose.yaml", "prod.yaml"):
        (tmp_path / name).write_text(compose_text(f"privileged: {name == faulty}"))
    command = ["audit", "--static", "--fail-on", "breached", "--compose", *arguments.split()]
    done = CliRunner().invoke(app, command)
    assert done.exit_code == code
    chosen = "compose.yaml" if "--no-override" in arguments else "prod.yaml"
    assert f"These files were read: {chosen}, .env." in " ".join(done.output.split())
