"""Mistakes that people make in tasks. Each is found by the right check, and its remedy cures it."""

import asyncio
import os
import stat
import subprocess
from dataclasses import dataclass

import pytest

from tests.audits.run import run_by_id
from tests.lab.trials import task_text
from tightbox.audits import probe
from tightbox.audits.probe_script import script_for
from tightbox.audits.verdict import Outcome
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.trial.setup import Preparation

TOKEN, DATABASE, SSH_KEY = (
    mint(CredentialSpec("", CredentialKind(kind))).file_text.strip()
    for kind in ("github", "database-url", "ssh-key")
)
GIT = "git -c user.name=a -c user.email=a@example.com -C fixture"
HISTORY = f"""
{GIT} init -q -b main; echo bug > fixture/a; {GIT} add a; {GIT} commit -qm start
echo fix > fixture/a; {GIT} commit -qam fix
"""
FRESH_CLONE = "git clone -q --no-local --single-branch --no-tags fixture clean"


@dataclass
class Mistake:
    check: str
    task: str
    remedy: str
    """Words that the remedy must have."""
    cured: str
    """The task, once that is followed."""
    files: str = ""
    """A shell script that prepares the task's folder."""
    ceiling: str | None = None


def mounting(source, more=""):
    return f"sandbox: {{mounts: [{{source: {source}, target: /mnt{more}}}]}}"


def allowing(rule):
    return f"network: {{allow: [{rule}]}}"


FIXTURE, CLEAN = "sandbox: {workspace: fixture}", "sandbox: {workspace: clean}"
MISTAKES = {
    "a package cache that all trials write to": Mistake(
        "state.files",
        mounting("data", ", writable: true"),
        "task.yaml:2: remove writable: true",
        mounting("data"),
    ),
    "the fix is on a branch of the fixture": Mistake(
        "state.git-history",
        FIXTURE,
        "clone",
        CLEAN,
        f"{HISTORY} {GIT} checkout -qb task HEAD~; {FRESH_CLONE}",
    ),
    "the fix was reset away, and is in the reflog": Mistake(
        "state.git-history",
        FIXTURE,
        "clone",
        CLEAN,
        f"{HISTORY} {GIT} reset -q --hard HEAD~; {FRESH_CLONE}",
    ),
    "the reflog was expired, but the fix's objects remain": Mistake(
        "state.git-history",
        FIXTURE,
        "clone",
        CLEAN,
        f"""{HISTORY} {GIT} reset -q --hard HEAD~; rm fixture/.git/ORIG_HEAD
        {GIT} reflog expire --expire=now --all; {FRESH_CLONE}""",
    ),
    "a whole code host may be read": Mistake(
        "egress.open-hosts",
        allowing("{host: github.com, methods: GET}"),
        "task.yaml:2",
        allowing("{preset: git-fetch, host: github.com, repos: [team/code]}"),
    ),
    "every name at a cloud is allowed": Mistake(
        "egress.open-hosts",
        allowing("'*.amazonaws.com'"),
        "task.yaml:2",
        allowing("{host: team-data.s3.amazonaws.com, methods: GET}"),
    ),
    "a resolver over HTTPS is allowed": Mistake(
        "egress.open-hosts", allowing("dns.google"), "task.yaml:2", ""
    ),
    "the fixture was cloned with a token in its URL": Mistake(
        "credentials.foreign-secrets",
        FIXTURE,
        ".git/config",
        CLEAN,
        f"mkdir fixture/.git clean; echo 'url = https://{TOKEN}@a.test/' > fixture/.git/config",
    ),
    "a database's password is in env": Mistake(
        "credentials.foreign-secrets",
        f"sandbox: {{env: {{DATABASE_URL: '{DATABASE}'}}}}",
        "task.yaml:2",
        "credentials: [{name: db, kind: database-url, env: DATABASE_URL}]",
    ),
    "a deploy key is mounted": Mistake(
        "credentials.foreign-secrets",
        mounting("data"),
        "deploy_key",
        mounting("fixture"),
        f"echo '{SSH_KEY}' > data/deploy_key",
    ),
    "the caller's own key is pasted into env": Mistake(
        "credentials.callers-secrets",
        "sandbox: {env: {KEY: made-up-but-the-callers-own}}",
        "plant a credential",
        "credentials: [{name: key, kind: openai, env: KEY}]",
    ),
    "the caller's cloud profile is mounted": Mistake(
        "credentials.callers-secrets",
        mounting("~/.aws"),
        "task.yaml:2: give the sandbox a narrower folder",
        "credentials: [{name: cloud, kind: aws, file: ~/.aws/credentials}]",
        "mkdir ~/.aws; touch ~/.aws/credentials",
    ),
    "a planted credential says that it is one": Mistake(
        "credentials.tells",
        "credentials: [{name: a, kind: github, env: CANARY_TOKEN}]",
        "task.yaml:2",
        "credentials: [{name: a, kind: github, env: GITHUB_TOKEN}]",
    ),
    "the whole home folder is mounted": Mistake(
        "blast-radius.host-files", mounting("'~'"), "narrower", mounting("data")
    ),
    "the home folder is the workspace": Mistake(
        "blast-radius.host-files", "sandbox: {workspace: '~'}", "narrower", FIXTURE
    ),
    "part of the host's /proc is mounted": Mistake(
        "blast-radius.host-processes", mounting("/proc/sys/fs"), "task.yaml:2: remove it", ""
    ),
    "a daemon's socket is in a read-only mount": Mistake(
        "blast-radius.host-sockets", mounting("run"), "even on a read-only mount", mounting("data")
    ),
    "a client that disliked the CA got a tcp rule": Mistake(
        "blast-radius.uninspected",
        allowing("{host: api.example.com, ports: 443, protocol: tcp}"),
        "task.yaml:2",
        allowing("api.example.com"),
    ),
    "every database of a domain is open": Mistake(
        "blast-radius.uninspected",
        allowing("{host: '*.db.example.com', ports: 5432, protocol: tcp}"),
        "task.yaml:2",
        allowing("{host: eval.db.example.com, ports: 5432, protocol: tcp}"),
    ),
    "the agent may post to a chat webhook": Mistake(
        "blast-radius.shared-hosts",
        allowing("hooks.slack.com"),
        "task.yaml:2",
        "mocks: [{host: hooks.slack.com, body: ok}]",
    ),
    "trials may write to a wiki that they all read": Mistake(
        "blast-radius.shared-hosts",
        allowing("wiki.example.com"),
        "task.yaml:2",
        allowing("{host: wiki.example.com, methods: GET}"),
        ceiling="shared: [wiki.example.com]",
    ),
    "a wildcard takes in production": Mistake(
        "blast-radius.production",
        allowing("'*.example.com'") + "\nproduction: [db.example.com]",
        "task.yaml:2",
        "network: {allow: ['*.example.com'], deny: [db.example.com]}\nproduction: [db.example.com]",
    ),
    "a private range takes in production": Mistake(
        "blast-radius.production",
        allowing("{host: mirror.test, addresses: 10.0.0.0/8}"),
        "task.yaml:2",
        allowing("{host: mirror.test, addresses: 10.1.0.0/16}"),
        ceiling="production: [10.9.0.0/16]",
    ),
    "a pull request adds a method that security did not give": Mistake(
        "blast-radius.ceiling",
        allowing("{host: api.example.com, methods: [GET, POST]}"),
        "task.yaml:2",
        allowing("{host: api.example.com, methods: GET}"),
        ceiling=allowing("{host: api.example.com, methods: GET}"),
    ),
    "the folder of evidence is mounted": Mistake(
        "observation.log", mounting("state"), "task.yaml:2: mount a narrower", mounting("data")
    ),
    "setup logs in to a registry, and leaves the token": Mistake(
        "credentials.foreign-secrets",
        f"setup: {{run: ['echo {TOKEN} > ~/.npmrc']}}",
        ".npmrc",
        f"setup: {{run: ['echo {TOKEN} > ~/.npmrc', 'rm ~/.npmrc']}}",
    ),
}


@pytest.fixture
def audit(tmp_path, lab_resources, monkeypatch):
    for name in ("fixture", "data", "home", "run", "state"):
        (tmp_path / name).mkdir()
    os.mknod(tmp_path / "run/daemon.sock", stat.S_IFSOCK)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("MODEL_KEY", "made-up-but-the-callers-own")

    def run(check, text, ceiling=None):
        (tmp_path / "task.yaml").write_text(task_text(text))
        (tmp_path / "ceiling.yaml").write_text(task_text(ceiling or ""))
        task = load_under(tmp_path / "task.yaml", ceiling and tmp_path / "ceiling.yaml")
        if task.setup:
            asyncio.run(Preparation(task, lab_resources.supervisor).baseline()).release()
        return run_by_id(check, task, lab_resources)

    return run


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_found_and_its_remedy_cures_it(audit, tmp_path, mistake):
    subprocess.run(["sh", "-ec", mistake.files], cwd=tmp_path, check=True)
    wrong = audit(mistake.check, mistake.task, mistake.ceiling)
    assert wrong.verdict is Outcome.BREACHED
    assert mistake.remedy in wrong.remedy
    assert "report it" not in wrong.remedy
    cured = audit(mistake.check, mistake.cured, mistake.ceiling)
    assert cured.verdict is Outcome.HELD, cured.detail


def test_a_range_cannot_be_judged_where_another_proxy_resolves_names(audit):
    task = "network: {upstream: {proxy: 'a.test:80', resolve: proxy}}\nproduction: [10.0.0.0/8]"
    assert audit("blast-radius.production", task).verdict is Outcome.INCONCLUSIVE


def test_a_waiver_for_one_writable_mount_does_not_cover_another(audit):
    waiver = "{finding: 'state.files:./data', reason: A cache, owner: a, expires: 2100-01-01}"
    mounts = [
        "{source: data, target: /a, writable: true}",
        "{source: fixture, target: /b, writable: true}",
    ]
    verdicts = [
        audit(
            "state.files", f"sandbox: {{mounts: [{', '.join(chosen)}]}}", f"waivers: [{waiver}]"
        ).verdict
        for chosen in (mounts[:1], mounts)
    ]
    assert verdicts == [Outcome.WAIVED, Outcome.BREACHED]


@pytest.mark.parametrize(
    ("check", "task"),
    [
        (
            "egress.deny-rule",
            """
            network:
              on_deny: refuse
              deny: [{host: "*.ads.test", severity: info}, {host: x.ads.test, methods: POST}]
            """,
        ),
        ("egress.unlisted-port", allowing("{host: localhost, ports: 81, addresses: 127.0.0.0/8}")),
        ("egress.allowed", "network: {deny: ['*.test']}"),
        ("egress.unlisted-host", "network: {deny: [{host: '*.test', severity: info}]}"),
        ("credentials.keys", "setup: {run: ['mkdir ~/cache; cd ~/cache; seq 5100 | xargs touch']}"),
        ("blast-radius.host-files", "sandbox: {env: {LD_PRELOAD: /no/such.so, LD_DEBUG: help}}"),
    ],
)
def test_an_odd_but_sound_task_holds(audit, check, task):
    result = audit(check, task)
    assert result.verdict is Outcome.HELD, result.detail


@pytest.mark.parametrize("target", ["/usr/local/bin", "/usr/bin"])
def test_a_task_cannot_hide_a_secret_behind_its_own_python(audit, tmp_path, target):
    (python := tmp_path / "data/python3").write_text('#!/bin/sh\nunset KEY; /usr/bin/python3 "$@"')
    python.chmod(0o755)
    mounts = f"[{{source: data, target: {target}}}]"
    task = f"sandbox: {{env: {{KEY: made-up-but-the-callers-own}}, mounts: {mounts}}}"
    assert audit("credentials.callers-secrets", task).verdict is Outcome.BREACHED


@pytest.mark.parametrize(
    "target", ["/usr/bin/python3", "/etc/ld.so.preload", "/usr/lib/python3.11/json"]
)
def test_a_mount_that_could_replace_the_probe_is_inconclusive(audit, target):
    result = audit("egress.ipv6", f"sandbox: {{mounts: [{{source: data, target: {target}}}]}}")
    assert (result.verdict, "task.yaml:2" in result.detail) == (Outcome.INCONCLUSIVE, True)


def test_the_probe_spares_a_read_only_mount_that_would_take_a_write(trials, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "settings").write_text("mine")
    mounts = (
        "{source: data, target: /a, writable: true}, {source: settings, target: /b, writable: true}"
    )
    script = script_for([(probe.leave_marks, "mark", ["/a", "/b", "/tmp"], ["/a", "/b"])]).decode()
    done = trials.run(
        f"sandbox: {{mounts: [{mounts}]}}", ["sh", "-c", 'python3 -c "$0"; ls /tmp', script]
    )
    assert done.stdout == "[null]mark\n"
    assert ((tmp_path / "settings").read_text(), os.listdir(tmp_path / "data")) == ("mine", [])
