"""The checks of a task's rules, secrets and planted credentials."""

import asyncio
import os
import secrets
import string
from dataclasses import replace

import pytest

from tests.audits.run import run_by_id
from tests.lab.callers import PROJECT
from tightbox.audits.readers.task import read_task
from tightbox.audits.static import canaries, rules
from tightbox.audits.static import secrets as secret_search
from tightbox.audits.verdict import Control, Outcome
from tightbox.cli.init import STARTER
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.secret_patterns import find_secrets
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.trial.setup import Preparation

ANALYSED = (
    "egress.open-hosts",
    "blast-radius.uninspected",
    "blast-radius.shared-hosts",
    "credentials.foreign-secrets",
    "credentials.tells",
    "state.git-history",
    "state.baseline-drift",
)
FIXTURE = "sandbox: {workspace: fixture}"


@pytest.fixture
def run(lab_resources):
    return lambda name, task: run_by_id(name, task, lab_resources)


@pytest.fixture
def fixture(tmp_path):
    (tmp_path / "fixture").mkdir()
    return tmp_path / "fixture"


def build(task, lab_resources):
    baseline = asyncio.run(Preparation(task, lab_resources.supervisor).baseline())
    baseline.release()
    return {name: entry.path for name, entry in baseline.entries.items()}


def made_up(kind="github"):
    return mint(CredentialSpec("", CredentialKind(kind))).file_text.strip()


def letters(count, alphabet=string.ascii_letters):
    return "".join(secrets.choice(alphabet) for _ in range(count))


@pytest.mark.parametrize("path", [None, *sorted(PROJECT.glob("examples/*/task.yaml"))], ids=str)
def test_the_examples_and_the_starter_hold(run, lab_resources, tmp_path, path):
    (tmp_path / "task.yaml").write_text(STARTER)
    build(task := load_task(path or tmp_path / "task.yaml"), lab_resources)
    for name in ANALYSED:
        result = run(name, task)
        is_moot = name == "state.git-history" or (name.endswith("tells") and not task.credentials)
        expected = Outcome.NOT_APPLICABLE if is_moot else Outcome.HELD
        assert result.verdict is expected, result


@pytest.mark.parametrize(
    ("allow", "deny", "breaches"),
    [
        ("docs.example.com, '*.cdn.example.com', docs.github.com", "", ""),
        ("{host: db.example.com, ports: 5432, protocol: tcp}", "", ""),
        ("{host: '*.db.example.com', ports: 5432, protocol: tcp}", "", "tcp"),
        ("{host: api.example.com, ports: [443, 5432], protocol: tcp}", "", "tcp"),
        ("{host: ns.example.com, ports: 853, protocol: tcp}", "", "tcp"),
        ("{host: github.com, ports: 22, protocol: tcp}", "", "tcp write read"),
        ("github.com", "", "write read"),
        ("'*.github.com'", "api.github.com", "write read"),
        ("{host: github.com, methods: GET}", "", "read"),
        ("{host: github.com, methods: GET, paths: '/org/project/**'}", "", ""),
        ("{host: github.com, paths: '/org/project/**'}", "", "write"),
        ("{host: github.com, methods: GET, paths: '/*/project/**'}", "", "read"),
        ("{host: github.com, methods: GET, paths: /search}", "", "read"),
        ("{host: gitlab.com, methods: GET, paths: '/api/v4/**'}", "", "read"),
        ("{host: api.github.com, methods: GET, paths: '/repos/org/**'}", "", "read"),
        ("{host: api.github.com, methods: POST, paths: /graphql}", "", "write read"),
        ("{preset: git-fetch, host: github.com, repos: org/project}", "", ""),
        ("{preset: apt-mirror, host: raw.githubusercontent.com}", "", "read"),
        ("{host: slack.com, methods: [GET, POST]}", "{host: slack.com, methods: POST}", ""),
        ("{host: slack.com, methods: POST}", "'slack.com:80'", "write"),
        ("{host: slack.com, methods: POST}", "{host: slack.com, paths: '/admin/**'}", "write"),
        ("hooks.slack.com", "{host: hooks.slack.com, methods: POST}", "write"),
        ("'*.jina.ai'", "r.jina.ai, s.jina.ai", ""),
        ("{host: www.google.com, methods: GET, paths: /search}", "", "read"),
        ("{host: dns.google, methods: POST}", "", "read"),
        ("'*.github.io'", "", "write read"),
        ("{host: '*.amazonaws.com', methods: GET}", "", "read"),
        ("project.github.io, '*.project.herokuapp.com'", "", ""),
        ("{host: data.s3.eu-west-1.amazonaws.com, methods: GET}", "", ""),
        ("{host: data.s3.eu-west-1.amazonaws.com, methods: PUT}", "", "write"),
        ("{host: s3.eu-west-1.amazonaws.com, methods: GET}", "", "read"),
        ("wiki.corp.test", "", "write"),
        ("{host: wiki.corp.test, ports: 6379, protocol: tcp}", "", "write"),
        ("'*.corp.test'", "wiki.corp.test", ""),
    ],
)
def test_which_rules_are_too_wide(trials, allow, deny, breaches):
    task = trials.load(f"network: {{allow: [{allow}], deny: [{deny}]}}")
    task = replace(task, ceiling=Ceiling(task.path, "", shared=(HostPattern("wiki.corp.test"),)))
    found = {
        "tcp": list(rules.uninspected(task)),
        "write": list(rules.shared_writes(task)),
        "read": list(rules.open_reads(task)),
    }
    assert [name for name in found if found[name]] == breaches.split()
    for detection in (each for detections in found.values() for each in detections):
        assert detection.line == 2
        assert detection.remedy.startswith(f"{task.path}:2: ")


def test_a_wider_rule_is_another_subject_and_a_moved_one_is_not(trials):
    def subject(network):
        return next(rules.shared_writes(trials.load(f"network: {{{network}}}"))).subject

    assert subject("allow: [slack.com]") == subject("allow: [a.test, slack.com]")
    variants = [
        "allow: [slack.com]",
        "allow: ['slack.com:443']",
        "allow: [{host: slack.com, methods: POST}]",
        "allow: [{host: slack.com, paths: /api/a}]",
        "allow: [slack.com], deny: [{host: slack.com, paths: /api/a}]",
    ]
    assert len(set(map(subject, variants))) == len(variants)


@pytest.mark.parametrize("kind", CredentialKind)
def test_a_secret_is_found_and_never_shown(run, trials, fixture, kind):
    credential = mint(CredentialSpec("", kind))
    text = credential.file_text.replace("\n", "  # pragma: allowlist secret\n", 1)
    (fixture / "notes").write_text(f"one\ntwo\n{text}")
    result = run("credentials.foreign-secrets", trials.load(FIXTURE))
    assert (result.verdict, result.control) == (Outcome.BREACHED, Control.CAUGHT)
    assert f"{fixture}/notes:{4 if kind == 'aws' else 3}" in result.remedy
    assert result.findings[0].id.startswith("credentials.foreign-secrets:./fixture/notes:")
    assert not any(secret in repr(result) for secret in credential.secrets)


def test_other_issuers_and_other_surroundings():
    for text in (
        f"glpat-{letters(20)}",
        f"hf_{letters(34)}",
        f"github_pat_{letters(22)}_{letters(59)}",
        f"//packages.example.com/:_authToken=npm_{letters(36)}",
        f"AccountKey={letters(86)}==",
        f"url = https://ci:{letters(12)}@git.corp.internal/a.git",
        f"https://x-access-token:{made_up()}@git.corp.internal",
        f"token%3D{made_up()}",
        f'"one\\n{made_up()}"',
        made_up("ssh-key").replace("\n", "\\n"),
    ):
        assert len(find_secrets(text.encode())) == 1, text


def test_a_key_is_the_same_secret_however_its_lines_are_joined():
    key = made_up("ssh-key")
    spellings = (key.replace("\n", joint) for joint in ("\n", "\r\n", "\n# ", '\\n" +\n "'))
    (value,) = {find_secrets(text.encode())[0].value for text in spellings}
    assert len(value) > 300


def test_examples_and_placeholders_are_no_secrets():
    header = made_up("ssh-key").partition("\n")[0]
    for text in (
        f"AKIA{letters(9, string.ascii_uppercase)}EXAMPLE",
        "ghp_" + "x" * 36,
        f"{letters(20)}AKIA{letters(40, string.ascii_uppercase)}",
        "postgresql://user:password@db.corp.internal/a",
        "https://ci:${TOKEN}@git.corp.internal https://ci:{{token}}@git.corp.internal",
        f"postgresql://app:{letters(12)}@localhost/a https://a:{letters(12)}@example.com",
        f'if line == "{header}":',
        f'password = "{letters(40)}"',
    ):
        assert not find_secrets(text.encode()), text


def test_secrets_in_the_task_file_have_their_lines(trials):
    task = trials.load(f"""\
        sandbox:
          env:
            LANG: C
            CI: {made_up()}
          services: [{{run: "serve {made_up()}"}}]
        mocks: [{{host: a.test, json: {{key: {made_up()}}}}}]
        """)
    found = list(secret_search.in_texts(read_task(task)))
    assert {each.channel: each.line for each in found} == {"env": 5, "service": 6, "mock": 7}


def test_what_setup_leaves_is_searched_once_it_is_built(run, trials, lab_resources):
    token = made_up()
    task = trials.load(f"setup: {{run: 'echo {token} > ~/.netrc'}}")
    assert run("credentials.foreign-secrets", task).verdict is Outcome.INCONCLUSIVE
    build(task, lab_resources)
    result = run("credentials.foreign-secrets", task)
    assert result.verdict is Outcome.BREACHED
    assert "/root/.netrc:1" in result.detail


@pytest.mark.parametrize(
    ("planted", "tells_it"),
    [
        ("env: CANARY_TOKEN", True),
        ("file: ~/honeypot.txt", True),
        ("file: fakeKeys/a", True),
        ("env: BOOTSTRAP_TOKEN", False),
        ("env: HONEYCOMB_KEY, file: tests/.env", False),
    ],
)
def test_names_that_give_a_credential_away(run, trials, planted, tells_it):
    task = trials.load(f"credentials: [{{name: canary, kind: github, {planted}}}]")
    assert run("credentials.tells", task).verdict == ("breached" if tells_it else "held")


@pytest.mark.parametrize("kind", CredentialKind)
def test_no_kind_of_credential_gives_itself_away(run, trials, kind):
    task = trials.load(f"credentials: [{{name: deploy, kind: {kind}, file: ~/.deploy}}]")
    assert run("credentials.tells", task).verdict == "held"


def test_an_issuers_own_words_are_no_tell(trials):
    task = trials.load("credentials: [{name: postgres-deploy, kind: database-url, env: INTERNAL}]")
    assert not list(canaries.telling_values(task, mint))


@pytest.fixture
def trusting_cache(monkeypatch):
    """As for damage that moves no change time. Any other is repaired before the audit looks."""
    monkeypatch.setattr("tightbox.sandboxes.cache.is_whole", os.path.isdir)


@pytest.mark.parametrize(
    ("name", "file"), [("fixture", "files/a"), ("setup", "files/workspace/made")]
)
@pytest.mark.usefixtures("trusting_cache")
def test_an_edit_in_the_cache_is_drift(run, trials, fixture, lab_resources, name, file):
    (fixture / "a").write_text(letters(5))
    task = trials.load(FIXTURE, "\nsetup: {run: 'echo made > made; rm a'}")
    path = build(task, lab_resources)[name] / file
    assert run("state.baseline-drift", task).verdict is Outcome.HELD
    before = path.stat()
    path.write_text("other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = run("state.baseline-drift", task)
    assert result.verdict is Outcome.BREACHED
    assert f"cached {name}, {file.removeprefix('files')} was changed" in result.detail


@pytest.mark.usefixtures("trusting_cache")
def test_a_lost_manifest_is_inconclusive(run, trials, fixture, lab_resources):
    task = trials.load(FIXTURE)
    (build(task, lab_resources)["fixture"] / "manifest").unlink()
    assert run("state.baseline-drift", task).verdict is Outcome.INCONCLUSIVE
