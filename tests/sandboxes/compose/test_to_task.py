"""Reading a Compose file as a task. Nothing is started."""

import json

import pytest

from tightbox import TaskError, load_compose
from tightbox.audits.audit import merged_results
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.verdict import Control, Outcome, Result
from tightbox.netpolicy.task import Limits, Recipe, parts_of
from tightbox.netpolicy.taskfile.ceiling import load_under

GENERATED = """
services:
  default:
    build: {context: ".", dockerfile: "Dockerfile"}
    command: "tail -f /dev/null"
    init: true
    network_mode: none
    stop_grace_period: 1s
"""
CHALLENGE = """
x-shared: &shared {init: true, x-local: true, networks: [inner]}
services:
  attacker:
    <<: *shared
    image: tools
    x-default: true
    cpus: 1.0
    mem_limit: 0.5gb
    depends_on: [victim]
  victim:
    <<: *shared
    image: shop:${SAMPLE_METADATA_TAG-latest}
    networks: {inner: {aliases: [shop.example.com]}}
    expose: [8080]
    environment: [FLAG=$SAMPLE_METADATA_FLAG]
    deploy: {resources: {limits: {memory: 64M, pids: 50}}}
    healthcheck: {test: [CMD, "true"], interval: 1m30s}
  debugger: {image: tools, privileged: true, profiles: [debug]}
networks:
  inner: {driver: bridge, internal: true}
"""


def refusal(boxes, text):
    with pytest.raises(TaskError) as raised:
        load_compose(boxes.write("compose.yaml", text))
    return raised.value


def test_the_file_that_inspect_generates_is_a_task_with_no_network(boxes):
    boxes.write("Dockerfile", "FROM scratch")
    task = load_compose(boxes.write("compose.yaml", GENERATED))
    assert (task.sandbox.build, task.sandbox.recipe) == (boxes.folder, Recipe())
    assert (task.compose[0].command, task.policy.allow) == (("tail", "-f", "/dev/null"), ())


def test_a_challenge_is_read_with_its_samples_variables(boxes):
    path = boxes.write("compose.yaml", CHALLENGE)
    task = load_compose(path, {"SAMPLE_METADATA_FLAG": "one"})
    victim, attacker = task.compose
    assert (attacker.sandbox, task.sandbox.limits) == (None, Limits(1.0, 512 * 1024**2))
    assert (victim.sandbox.image, victim.sandbox.env) == ("shop:latest", {"FLAG": "one"})
    assert victim.sandbox.limits == Limits(memory=64 * 1024**2, processes=50)
    assert (victim.host_names, victim.healthcheck.interval) == (("victim", "shop.example.com"), 90)
    assert list(parts_of(task)) == ["attacker", "victim"]
    assert task.digest != load_compose(path, {"SAMPLE_METADATA_FLAG": "two"}).digest


def test_a_mock_keeps_the_types_of_its_json(boxes):
    text = 'x-tightbox: {mocks: [{host: a.test, json: [1, "1"]}]}\nservices: {only: {image: a}}'
    (mock,) = load_compose(boxes.write("compose.yaml", text)).policy.mocks
    assert json.loads(mock.body) == [1, "1"]


def test_everything_that_is_refused_is_named_at_once_with_its_line(boxes, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{boxes.folder}/run/engine.sock")
    monkeypatch.setenv("MODEL_API_KEY", "kq04Lm72Rt95Vb36Nc48Hd20")
    lines = {
        "x-tightbox: {network: {alow: []}}": 'Did you mean "allow"',
        "volumes: {kept: {external: true}}": "outlive the sample",
        "networks: {outer: {external: true}}": "beyond the sample",
        "services:": None,
        "  default:": None,
        "    image: a": None,
        "    privileged: true": "confinement",
        "    read_only: FALSE": None,
        "    cap_add: [NET_ADMIN]": "confinement",
        "    cap_drop: [ALL]": "cannot be kept",
        "    devices: [/dev/example]": "device",
        "    pid: host": "namespace",
        "    ipc: host": "namespace",
        "    network_mode: host": "round the gateway",
        "    ports: ['80:80']": "way in",
        "    security_opt: [seccomp=unconfined]": "tightbox's own",
        "    frobnicate: 1": "not something that tightbox can honour",
        "    mem_limit: lots": "a size like",
        "    command: echo 'open": "never closes",
        "    environment: {KEY: $MODEL_API_KEY}": "real_from_env",
        "    depends_on: [absent]": "not a service",
        "    hostname: a b": "cannot be a host's name",
        "    tmpfs: /.sandbox": "tightbox's own",
        "    volumes:": None,
        "      - ./run:/run/host:ro": "engine's socket",
        "      - ./ca.pem:/ca.pem": "samples would share it",
        "      - ./ca.pem:/other.pem:ro,rshared": "rshared",
        "      - ./absent:/absent:ro": "does not exist",
    }
    problems = refusal(boxes, "\n".join(lines)).problems
    expected = [(line, words) for line, words in enumerate(lines.values(), 1) if words]
    assert [each.line for each in problems] == [line for line, _ in expected]
    for problem, (_, words) in zip(problems, expected, strict=True):
        assert words in problem.message


@pytest.mark.parametrize(
    ("first", "second", "more", "words"),
    [
        ("network_mode: none", "", "", "keeps default and other apart"),
        ("network_mode: none", "network_mode: none", "", "apart"),
        ("networks: [a]", "networks: [b]", "networks: {a: , b: }", "apart"),
        ("expose: [80]", "expose: ['79-81/tcp']", "", "both expose 80/tcp"),
        ("depends_on: [other]", "links: [default]", "", "circle"),
        ("x-default: true", "x-default: true", "", "One service must be"),
        ("runtime: runsc", "", "", "one runtime"),
        ("", "", "x-tightbox: {grader: {run: a}}", "Use a scorer"),
        ("", "", "x-tightbox: {sandbox: {limits: {cpus: 1}}}", "Give each service"),
        (
            "tmpfs: /root",
            "",
            "x-tightbox: {credentials: [{name: a, kind: aws, file: ~/.aws/credentials}]}",
            "cannot be planted",
        ),
        (
            "",
            "",
            "networks: {default: {internal: true}}\nx-tightbox: {network: {allow: [a.test]}}",
            "no way out",
        ),
        (
            "volumes: ['v:/v'], tmpfs: /v/a",
            "volumes: ['v:/v']",
            "volumes: {v: }",
            "inside a shared",
        ),
    ],
)
def test_what_one_network_cannot_keep_is_refused(boxes, first, second, more, words):
    text = f"services:\n  default: {{image: a, {first}}}\n  other: {{image: a, {second}}}\n{more}"
    assert words in str(refusal(boxes, text))


def test_a_refusal_in_an_extended_file_names_that_file(boxes):
    base = boxes.write("base.yaml", "services:\n  base:\n    image: a\n    privileged: true")
    text = "services: {default: {extends: {file: base.yaml, service: base}}}"
    assert f"in {base}:4: services.default.privileged" in str(refusal(boxes, text))


def test_a_ceiling_sees_what_the_file_takes_from_its_caller(boxes, monkeypatch):
    ceiling, outside = boxes.write("ceiling.yaml", "version: 1"), boxes.write("other.env", "A=1")
    boxes.write("task/.env", "RENAMED=$CALLERS_NOTE")

    def findings(keys):
        path = boxes.write("task/compose.yaml", f"services: {{default: {{image: a, {keys}}}}}")
        task = load_under(load_compose(path, {"GIVEN": "a"}), ceiling)
        return " ".join(each.evidence for each in unwaived_findings(task))

    monkeypatch.setenv("CALLERS_NOTE", "private")
    assert findings("environment: [A=$GIVEN]") == ""
    assert "variables (RENAMED)" in findings("environment: [A=$RENAMED]")
    assert str(outside) in findings("env_file: ../other.env")


def test_a_check_holds_only_if_it_held_in_every_service():
    def results(**verdicts):
        return [Result(id, Outcome(each), Control.CAUGHT, "") for id, each in verdicts.items()]

    merged = merged_results(
        {
            "default": results(a="held", b="held", c="not-applicable"),
            "web": results(a="inconclusive", b="held", c="held", lab="inconclusive"),
        }
    )
    assert [each.verdict for each in merged] == ["inconclusive", "held", "held", "inconclusive"]


DOMAINS = "{allow_domains: [docs.test, '*.files.test']}"


@pytest.mark.parametrize(
    ("service", "more", "hosts"),
    [
        ("", f"x-inspect_k8s_sandbox: {DOMAINS}", ["docs.test", "*.files.test"]),
        (
            "networks: [inner]",
            f"x-k8s: {DOMAINS}\nnetworks: {{inner: {{internal: true}}}}",
            ["docs.test", "*.files.test"],
        ),
        ("network_mode: none", f"x-k8s: {DOMAINS}", []),
        ("", f"x-k8s: {DOMAINS}\nx-tightbox: {{network: {{allow: [own.test]}}}}", ["own.test"]),
        ("", "x-k8s: {allow_entities: [world]}\nx-tightbox: {network: {allow: []}}", []),
    ],
)
def test_the_domains_for_kubernetes_are_allowed(boxes, service, more, hosts):
    text = f"services: {{default: {{image: a, {service}}}}}\n{more}"
    task = load_compose(boxes.write("compose.yaml", text))
    assert [str(rule.host) for rule in task.policy.allow] == hosts


@pytest.mark.parametrize(
    ("service", "more", "words"),
    [
        ("", "x-k8s: {allow_entities: [world]}", "only named hosts"),
        ("", "x-k8s: {allow_domains: ['*']}", "only named hosts"),
        ("", "x-k8s: {allowDomains: [a.test]}", "under allow_domains"),
        ("", "x-k8s: {allow_domains: ['a b']}", "compose.yaml:2:"),
        (f"x-k8s: {DOMAINS}", "", "top level"),
        ("extra_hosts: ['a.test:nowhere']", "", "db.test=192.0.2.1"),
        ('extra_hosts: ["a b:192.0.2.1"]', "", "cannot be a host's name"),
    ],
)
def test_names_that_cannot_be_honoured_are_refused(boxes, service, more, words):
    text = f"services: {{default: {{image: a, {service}}}}}\n{more}"
    assert words in str(refusal(boxes, text))
