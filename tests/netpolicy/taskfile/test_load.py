import json
import os
import pickle
import re
from datetime import datetime
from ipaddress import ip_network
from pathlib import Path

import certifi
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.netpolicy.task_files import complaint, load, load_bytes
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Mount
from tightbox.netpolicy.taskfile.load import load_task

REFERENCE = Path(__file__).parents[3] / "docs" / "reference" / "task-file.md"
CLEAN = """\
# Für den Test
version: 1
sandbox:
  env: {LANG: C.UTF-8}
  mounts:
    - {source: ., target: /data}
  limits: {time: 90s}
network:
  allow:
    - xn--bcher-kva.test
    - host: api.test
      ports: [8443]
      methods: [GET, POST]
      paths: ["/v1/**"]
  deny:
    - "*.ads.test"
credentials:
  - {name: token, kind: github, env: TOKEN, file: ~/.token}
mocks:
  - {host: fake.test, json: {a: [1]}}
production: [prod.test, 10.9.0.0/16, ./live]
"""
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be-unmarked": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-32-le-unmarked": CLEAN.encode("utf-32-le"),
    "windows-1252-comment": CLEAN.encode("cp1252"),
    "no-break-spaces": CLEAN.replace(" ", "\u00a0").encode(),
    "trailing-space": CLEAN.replace("\n", " \t\n\t\n").encode(),
    "document-marks": f"---\n{CLEAN}...\n".encode(),
    "json": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_however_it_is_saved_the_task_is_the_same(tmp_path, form):
    assert load_bytes(tmp_path, SAVED[form]).digest == load_bytes(tmp_path, CLEAN.encode()).digest


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("xn--bcher-kva.test", "BÜCHER.test."),
        ("api.test", '" api.test "'),
        ("api.test", "api.test\u200b"),
        ("api.test\n      ports: [8443]", "api.test:8443"),
        ("api.test\n      ports: [8443]", "https://api.test:8443/"),
        ("ports: [8443]", 'port: "8443"'),
        ("[GET, POST]", "get, post"),
        ('["/v1/**"]', "/v1/**"),
        ('\n    - "*.ads.test"', " \u201c*.ads.test\u201d"),
        ("network:", "Network:"),
        ("github", "GitHub"),
        ("90s", "1.5 minutes"),
        ("{LANG: C.UTF-8}", "[LANG=C.UTF-8]"),
        ("{host: fake.test,", "{<<: {host: fake.test, json: 2},"),
    ],
)
def test_however_it_is_typed_the_task_is_the_same(tmp_path, clean, typed):
    assert clean in CLEAN
    retyped = load_bytes(tmp_path, CLEAN.replace(clean, typed).encode())
    assert retyped.digest == load_bytes(tmp_path, CLEAN.encode()).digest


@pytest.mark.parametrize(
    ("before", "after"),
    [
        *[("C.UTF-8", "C"), ("/data", "/data, writable: true"), ("90s", "91s"), ("8443", "443")],
        *[("POST", "PUT"), ("/v1", "/v2"), ("*.ads", "ads"), ("github", "slack"), ("[1]", "[2]")],
        *[("prod.test", "p.test"), ("./live", "./other")],
    ],
)
def test_a_change_of_meaning_changes_the_digest(tmp_path, before, after):
    changed = load_bytes(tmp_path, CLEAN.replace(before, after).encode())
    assert changed.digest != load_bytes(tmp_path, CLEAN.encode()).digest


def test_the_digest_survives_a_move(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = load_bytes(tmp_path / "elsewhere", CLEAN.encode())
    assert moved.digest == load_bytes(tmp_path, CLEAN.encode()).digest


def test_a_full_task_is_read_and_can_be_pickled(tmp_path):
    task = pickle.loads(pickle.dumps(load_bytes(tmp_path, CLEAN.encode())))
    assert task.name == "task"
    assert task.sandbox.time_limit == 90
    assert task.sandbox.mounts == (Mount(tmp_path, "/data", False, 6),)
    assert task.policy.allow[1].describe() == "api.test, port 8443, GET POST, path /v1/**"
    assert (task.policy.allow[1].label, task.policy.allow[1].line) == ("network.allow[1]", 11)
    assert task.policy.deny[0].describe() == "*.ads.test, any port, any method, any path"
    assert task.credentials[0].file == "~/.token"
    assert task.production.ranges == (ip_network("10.9.0.0/16"),)
    assert task.production.paths == (tmp_path / "live",)


def test_values_stay_as_typed(tmp_path):
    env = '{A: 1.10, B: no, C: 010, D: 1:30, E: null, on: " x\u00a0", G: "\\ud83d\\ude00"}'
    assert list(load(tmp_path, f"sandbox:\n  env: {env}").sandbox.env.items()) == [
        *{"A": "1.10", "B": "no", "C": "010", "D": "1:30", "E": "null"}.items(),
        *{"on": " x\u00a0", "G": "\U0001f600"}.items(),
    ]


def test_mock_bodies(tmp_path):
    as_json, as_text = load(
        tmp_path,
        """
        mocks:
          - {host: a.test, json: [1.10, "1", no, 010, true, null, {}]}
          - host: a.test
            headers: {content-type: text/csv, Set-Cookie: [a=1, b=2]}
            body: |
              a\u00a0b
              \t# c
        """,
    ).policy.mocks
    assert as_json.body == b'[1.10, "1", "no", "010", true, null, {}]'
    assert as_json.headers == (("Content-Type", "application/json"),)
    assert as_text.body == "a\u00a0b\n\t# c\n".encode()
    assert [value for _, value in as_text.headers] == ["text/csv", "a=1", "b=2"]


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("", "is blank"),
        ('" "', "is blank"),
        ("https://a.test/docs/", '{host: "a.test", paths: ["/docs/**"]}'),
        ('"*"', "no rule can cover every host"),
        ("*", 'Write "*", with the quotes'),
        ("*.a.test", 'Write "*.a.test", with the quotes'),
        ('"*.com"', 'Write "*.example.com"'),
        ('"*.co.uk"', 'Write "*.example.co.uk"'),
        ('"*a.test"', 'Write "*.a.test"'),
        (".a.test", 'Write "*.a.test"'),
        ("a.test, b.test", "not one host"),
        ("a.test: 443", '"a.test:PORT"'),
        ("https://me:hunter2@a.test", 'has a user name before the host. Write "a.test".'),
        ("ssh://a.test", "only HTTP"),
        ("10.0.0.0/8", "addresses: [10.0.0.0/8]"),
        ("0x7f.1", "not a plain IPv4 address"),
        ("127.0.0.1", "loopback"),
        ('"[::ffff:169.254.169.254]"', "metadata"),
        ("168.63.129.16", "metadata"),
        ("[2001:db8::1]:443", "quotes"),
        ("{host: a.test:80, ports: [443]}", "implies port 80"),
        ("{host: a.test, ports: []}", "all or none"),
        ("{host: a.test, methods: }", "all or none"),
        ("{host: a.test, ports: [0]}", "from 1 to 65535"),
        ("{host: a.test, methods: [DELTE]}", 'Did you mean "DELETE"?'),
        ("{host: a.test, paths: [v1**]}", 'Write "/v1/**"'),
        ("{host: a.test, addresses: [10.2.3.4/16]}", "Write 10.2.3.4 or 10.2.0.0/16"),
        ("{host: a.test, addresses: [169.254.169.254]}", "no rule opens"),
        ("{host: a.test, protocol: tcp}", "with no ports"),
        ("{host:a.test}", "with a space"),
        ("{ports: [80]}", 'has no "host"'),
    ],
)
def test_an_unclear_rule_gets_its_line_and_advice(tmp_path, entry, advice):
    message = complaint(tmp_path, f"network:\n  allow:\n    - {entry}\n")
    assert message.startswith("task.yaml:4: ")
    assert advice in message


MOUNTED = "sandbox: {env: {A: b}, mounts: [{source: ., target: /root/.aws}]}\n"


def credentials(*places):
    entries = (f"{{name: c{n}, kind: aws, {place}}}" for n, place in enumerate(places))
    return f"credentials: [{', '.join(entries)}]"


@pytest.mark.parametrize(
    ("body", "line", "advice"),
    [
        ("network:\n  alow: []", 3, 'network.alow is not a known key. Did you mean "allow"?'),
        ("network: {}\nNetwork: {}", 3, "repeated from line 2"),
        ("network:\n\tallow: []", 3, "Indent with spaces"),
        ("network: {on_deny: allow}", 2, "explain, refuse"),
        ("sandbox: {runtime: runsc}", 2, "backend: docker"),
        ("sandbox: {backend: docker}", 2, "image"),
        ("sandbox: {limits: {time: 1:30}}", 2, "1h30m"),
        ("sandbox: {limits: {time: 0}}", 2, "out of range"),
        ("sandbox: {workspace: ./absent}", 2, "No such file"),
        ("sandbox: {user: a/b}", 2, "not a user name"),
        ("sandbox: {env: {A: }}", 2, "nothing is inherited"),
        ("sandbox: {env: {A: \u201cb\u201d}}", 2, "curly quotes"),
        ("sandbox: {mounts: [.:/data]}", 2, "{source: ., target: /data}"),
        ("sandbox: {mounts: [{source: ., target: data}]}", 2, "not absolute"),
        ("sandbox: {mounts: [{source: ., target: //a/../proc/1}]}", 2, "belong to the sandbox"),
        ("sandbox: {workspace: ., mounts: {source: ., target: /workspace/}}", 2, "already fills"),
        ("credentials: [{name: a, kind: aws}]", 2, "planted nowhere"),
        ("credentials: [{name: a, kind: githb, env: A}]", 2, 'Did you mean "github"?'),
        ("credentials: [&a {name: a, kind: aws, env: A}, *a]", 2, "[0].name already uses"),
        (credentials("env: A", "env: A"), 2, "already uses"),
        (credentials("file: a", "file: /workspace/./a"), 2, "already uses"),
        (credentials("file: a", "file: a/b"), 2, "beneath another"),
        (credentials("file: a/b", "file: a"), 2, "is a folder"),
        (MOUNTED + credentials("env: A"), 3, "sandbox.env already uses"),
        (MOUNTED + credentials("file: ~/.aws/credentials"), 3, "meets the mount"),
        ("mocks: [{host: a.test, json: 1, body: b}]", 2, "Keep one"),
        ("mocks: [{host: a.test, status: 204, body: b}]", 2, "forbids"),
        ('mocks: [{host: a.test, headers: {A: "b\\r\\nC: d"}}]', 2, "control character"),
        ("mocks: [{host: a.test, headers: {Content-Length: 1}}]", 2, "set by the proxy"),
        ("production: [data/live]", 2, "a host or a path"),
        ("network: {upstream: {extra_ca: task.yaml}}", 2, "no valid certificate"),
        ("name: !!python/name:os.getcwd", 2, "tags are not read"),
        ('name: "a\nmocks: []', 2, "never closes"),
        ("---\nnetwork: {}", 3, "second document"),
        ("# note\u2028network: {allow: [a.test]}", 2, "U+2028"),
        ("// note\nname: a", 2, 'Start it with "#"'),
        ("```", 2, "Markdown fence"),
        ("name: &a [*a]", 2, "no finished anchor"),
        pytest.param("name: " + "[" * 100_000, 2, "nested more than 32", id="deep"),
    ],
)
def test_a_mistake_gets_its_line_and_advice(tmp_path, body, line, advice):
    message = complaint(tmp_path, body)
    assert message.startswith(f"task.yaml:{line}: ")
    assert advice in message


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"", "is empty"),
        (b"name: a", "has no version"),
        (b"version: 2", "cannot read"),
        (b"- a.test", "is a list"),
        (b"version: '3'\nservices: {a: {image: b}}", "is a Compose file"),
        (b"version: 1\nservices: {a: {image: b}}", "services is not a known key"),
        ("version: 1\nname: für".encode("cp1252"), "Save the task as UTF-8"),
        pytest.param(b"#" * (4 * 1024 * 1024 + 1), "over 4 MiB", id="huge"),
    ],
)
def test_a_file_that_is_no_task_is_refused(tmp_path, content, advice):
    assert advice in complaint(tmp_path, content)


def test_a_misspelt_file_name_is_refused(tmp_path):
    with pytest.raises(TaskError, match=r"tsak\.yaml: There is no such file"):
        load_task(tmp_path / "tsak.yaml")


def test_alias_expansion_is_bounded(tmp_path):
    levels = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(12)]
    assert "aliases are expanded" in complaint(tmp_path, "\n".join(["a0: &a0 x", *levels]))


def test_every_problem_is_reported_in_order_and_as_text(tmp_path):
    message = complaint(tmp_path, 'production: [a..b]\nsandbox: {usr: a}\n"\\e[2J": 1')
    assert re.findall(r"^task.yaml:(\d)", message, re.MULTILINE) == ["2", "3", "4"]
    assert "\x1b" not in message


def test_a_pipe_cannot_be_mounted(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe or device" in complaint(tmp_path, "sandbox: {mounts: {source: pipe, target: /p}}")


def test_a_wildcard_may_cover_a_private_suffix_and_a_deny_rule_any(tmp_path):
    policy = load(tmp_path, 'network: {allow: ["*.internal"], deny: ["*.com"]}').policy
    assert policy.judge_name("a.internal").reason is Reason.ALLOW_RULE
    assert policy.judge_name("example.com").reason is Reason.DENY_RULE


def test_extra_ca_keeps_only_the_certificates(tmp_path):
    certificate = self_signed()
    pem = certificate.public_bytes(Encoding.PEM).decode()
    untidy = f"Subject: Büro\n{pem}".replace("\n", "\r\n").encode("utf-16")
    pasted = pem.replace("\n", "\n\xa0\xa0").encode()
    labelled = pem.replace("-\n", "-\nFriendly Name: ours\n\n", 1).encode()
    for content in (untidy, pasted, labelled, certificate.public_bytes(Encoding.DER)):
        (tmp_path / "ca").write_bytes(content)
        assert load(tmp_path, "network: {upstream: {extra_ca: ca}}").extra_ca == pem


def test_extra_ca_takes_the_public_roots_with_no_warning(tmp_path, recwarn):
    task = load(tmp_path, f"network: {{upstream: {{extra_ca: {certifi.where()}}}}}")
    assert task.extra_ca.count("-----BEGIN") == certifi.contents().count("-----BEGIN")
    assert not recwarn.list


@pytest.mark.parametrize("damage", ["-", "*", "", "AAAAA"])
def test_extra_ca_is_refused_if_one_certificate_is_damaged(tmp_path, damage):
    pem = self_signed().public_bytes(Encoding.PEM).decode()
    (tmp_path / "ca").write_text(pem + pem[:30] + damage + pem[31:])
    assert "no valid certificate" in complaint(tmp_path, "network: {upstream: {extra_ca: ca}}")


def test_extra_ca_is_refused_if_anything_follows_a_binary_certificate(tmp_path):
    (tmp_path / "ca").write_bytes(self_signed().public_bytes(Encoding.DER) * 2)
    assert "no valid certificate" in complaint(tmp_path, "network: {upstream: {extra_ca: ca}}")


def self_signed():
    key = Ed25519PrivateKey.generate()
    name = x509.Name.from_rfc4514_string("CN=ca.test")
    start, end = datetime(2020, 1, 1), datetime(2040, 1, 1)
    return x509.CertificateBuilder(name, name, key.public_key(), 1, start, end).sign(key, None)


@settings(max_examples=400)
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 8), st.text("[]{}:,-*&!|\"'\\\n\t ~/%.é", max_size=3)
)
def test_a_damaged_file_loads_or_gets_a_message(tmp_path_factory, start, length, damage):
    damaged = CLEAN[:start] + damage + CLEAN[start + length :]
    try:
        assert len(load_bytes(tmp_path_factory.getbasetemp(), damaged.encode()).digest) == 64
    except TaskError as error:
        assert all(problem.line for problem in error.problems)


def test_the_reference_has_a_working_example_and_every_reason(tmp_path):
    reference = REFERENCE.read_text(encoding="utf-8")
    for folder in ("fixture", "data", "grader"):
        (tmp_path / folder).mkdir()
    example = reference.split("```yaml\n")[1].split("```")[0]
    assert load_bytes(tmp_path, example.encode()).name == "fix-the-bug"
    assert [reason for reason in Reason if f"| `{reason}` |" not in reference] == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (r'name: "\ud83d\U00110000"', "An escape or a % directive is out of range"),
        (r'name: "\ud83d\UFFFFFFFF"', "An escape or a % directive is out of range"),
        ("mocks: [{host: a.test, template: '{{ %s }}'}]" % ("9" * 4400), "number that is too long"),
        ("mocks: [{host: a.test, path: /a%2f, collection: {name: a}}]", "no items beneath"),
    ],
    ids=["past-unicode", "past-an-int", "long-number", "encoded-slash"],
)
def test_a_value_that_trips_an_inner_parser_is_a_mistake_in_the_task(tmp_path, body, cause):
    assert cause in complaint(tmp_path, body)
