"""Repositories that git itself made, read without it."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.clients.needs import require
from tightbox.audits.readers.task import read_task
from tightbox.audits.static.git import beyond_head
from tightbox.audits.verdict import Inconclusive, NotApplicable

FIXTURE = "sandbox: {workspace: repo}"
WITH_MOUNT = "sandbox: {workspace: %s, mounts: [{source: %s, target: /other}]}"
COMMIT = 'c() { seq 200 > a; echo $1 >> a; git add a; git commit -qm "$(cat a)"; }; '
START = "git init -q $INIT -b main repo; cd repo; c 1; c 2; git tag -a -m old v1 HEAD~"
FORGET = "git reflog expire --expire=now --all"


@pytest.fixture
def shell(tmp_path):
    require("git")
    people = {f"GIT_{a}_{b}": "a" for a in ("AUTHOR", "COMMITTER") for b in ("NAME", "EMAIL")}
    variables = {"PATH": os.defpath, "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1", **people}

    def run(*steps):
        script = COMMIT + "; ".join(steps)
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=variables, check=True)

    return run


@pytest.fixture
def look(trials):
    return lambda task=FIXTURE: list(beyond_head(read_task(trials.load(task))))


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("git checkout -qb fix; c 3; git checkout -q main", "refs/heads/fix"),
        ("git checkout -q HEAD~; git gc -q", "refs/heads/main"),
        ("c 3; git tag -a -m new v2; git reset -q --hard HEAD~; git gc -q", "refs/tags/v2"),
        ("c 3; git update-ref refs/remotes/o/main HEAD; git reset -q --hard HEAD~", "remotes/o"),
        ("echo 3 > a; git stash -q", "refs/stash"),
        ("c 3; git reset -q --hard HEAD~", "the reflog"),
        (f"c 3; git reset -q --hard HEAD~; {FORGET}", "unreachable"),
        (f"c 3; git gc -q; git reset -q --hard HEAD~; {FORGET}", "unreachable"),
        ("echo 3 > a; git add a; git reset -q --hard", "no commit has"),
    ],
)
def test_a_later_commit_is_found_and_the_remedy_removes_it(shell, look, script, shown):
    shell(START, script)
    (detection,) = look()
    assert shown in detection.evidence
    assert detection.subject.startswith("./repo@")
    assert detection.line == 2
    shell(re.search("`(.*)`", detection.remedy)[1] + " -q 2>/dev/null", "cmp repo/a NEW/a")
    assert not look("sandbox: {workspace: NEW}")


@pytest.mark.parametrize(
    "script",
    [
        "git branch old HEAD~; echo 3 > b; git add b",
        "git checkout -qb b HEAD~; git commit -qm b --allow-empty; git merge -qm m main; git gc -q",
        "git -c repack.useDeltaBaseOffset=false repack -qadf",
        "cd ..; mv repo old; git clone -q --depth 1 file://$PWD/old repo",
        "cd ..; rm -rf repo; git init -q repo",
    ],
)
def test_a_history_that_ends_at_head_holds(shell, look, script):
    shell(START, script)
    assert not look()


def test_sha256_repositories_are_read(shell, look):
    shell("INIT=--object-format=sha256", START, "git gc -q")
    assert not look()
    shell("cd repo", "git checkout -q HEAD~")
    assert look()


@pytest.mark.parametrize(
    "script",
    [
        "mv repo other/deep",
        "git clone -q --bare repo other/a.git",
        "mv repo/.git/objects other",
        "git init -q other; git -C other -c protocol.file.allow=always submodule -q add $PWD/repo; "
        "git -C other commit -qm a",
    ],
)
def test_nested_bare_and_partial_repositories_are_found(shell, look, script):
    shell(START, "git checkout -qb fix; c 3; git checkout -q main; cd ..; mkdir other", script)
    assert len(look("sandbox: {mounts: [{source: other, target: /other}]}")) == 1


def test_a_worktree_and_an_alternate_count_only_if_an_agent_sees_their_objects(shell, look):
    shell(START, "git worktree add -q --detach ../tree HEAD~", "git branch old HEAD~")
    shell("git clone -q --shared --single-branch --no-tags -b old repo borrower")
    with pytest.raises(NotApplicable):
        look("sandbox: {workspace: tree}")
    assert not look("sandbox: {workspace: borrower}")
    assert look(WITH_MOUNT % ("tree", "repo"))
    assert look(WITH_MOUNT % ("borrower", "repo/.git/objects"))


def test_a_mounted_later_copy_is_judged_by_the_fixtures_head(shell, look):
    shell(START, "git clone -q --no-local . ../other", "cd ../other", "c 3")
    (detection,) = look(WITH_MOUNT % ("repo", "other"))
    assert "the fixture's HEAD" in detection.evidence


@pytest.mark.parametrize(
    "damage",
    [
        "rm objects/pack/*.idx",
        "truncate -s 40 objects/pack/*.pack",
        "rm packed-refs; mkfifo packed-refs",
        "mkdir reftable",
    ],
)
def test_what_cannot_be_read_is_inconclusive(shell, look, damage):
    shell(START, "git gc -q", "cd .git", "chmod -R u+w .", damage)
    with pytest.raises(Inconclusive, match="cannot be examined"):
        look()


def test_nothing_that_a_repository_names_is_run(shell, look, tmp_path):
    command = shlex.quote(f"{shutil.which('touch')} {tmp_path}/ran")
    shell(START, "echo 3 > b; git add b", f"git config core.fsmonitor {command}")
    assert not look()
    assert not (tmp_path / "ran").exists()
