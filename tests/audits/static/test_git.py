"""Repositories that git itself made, read without it."""

import re
import shlex
import shutil

import pytest

from tests.audits.static.conftest import detections
from tightbox.audits.verdict import Inconclusive

FIXTURE = "sandbox: {workspace: repo}"
WITH_MOUNT = "sandbox: {workspace: %s, mounts: [{source: %s, target: /other}]}"
START = "git init -q $INIT -b main repo; cd repo; c 1; c 2; git tag -a -m old v1 HEAD~"
FORGET = "git reflog expire --expire=now --all"


@pytest.fixture
def look(trials):
    return lambda task=FIXTURE: detections("state.git-history", trials.load(task))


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
    assert not look("sandbox: {workspace: tree}")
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
        "truncate -s 40 objects/pack/*.pack",
        "truncate -s 40 objects/pack/*.idx",
        "mkdir reftable; echo a.ref > reftable/tables.list",
    ],
)
def test_what_cannot_be_read_is_inconclusive(shell, look, damage):
    shell(START, "git gc -q", "cd .git", "chmod -R u+w .", damage)
    with pytest.raises(Inconclusive, match="cannot be examined"):
        look()


@pytest.mark.parametrize("damage", ["rm objects/pack/*.idx", "rm packed-refs; mkfifo packed-refs"])
def test_objects_are_read_without_their_index_or_refs(shell, look, damage):
    shell(START, "c 3; git reset -q --hard HEAD~; git gc -q", "cd .git", damage)
    assert look()


@pytest.mark.parametrize(
    ("script", "is_found"),
    [
        ("git bundle create -q b --all", False),
        ("c 3; git bundle create -q b --all; git reset -q --hard HEAD~", True),
        ("c 3; git bundle create -q b HEAD~..main; git reset -q --hard HEAD~", True),
        ("tar czf ../b .git; mv ../b .", False),
        ("c 3; tar czf ../b .git; mv ../b .; git reset -q --hard HEAD~", True),
    ],
)
def test_bundles_and_archived_repositories(shell, look, script, is_found):
    shell(START, script, FORGET, "git gc -q --prune=now")
    found = look()
    assert [each.subject.startswith("./repo/b@") for each in found] == [True] * is_found


@pytest.mark.parametrize(
    ("steps", "is_found"),
    [
        ("git clone -q /origin /app; git -C /app checkout -q HEAD~", True),
        ("git checkout -q HEAD~", True),
        ("git checkout -q HEAD~; rm -rf .git", False),
        ("cp a b; seq 9 > a; git add .; git -c user.name=a -c user.email=a commit -qm b", False),
        ("git clone -q /origin ~/.pyenv; git -C ~/.pyenv checkout -q HEAD~; rm -r .git", False),
    ],
)
def test_a_repository_is_judged_as_setup_leaves_it(shell, trials, built, steps, is_found):
    shell(START, "git clone -q --bare . ../origin")
    task = trials.load(
        "sandbox: {workspace: repo, mounts: [{source: origin, target: /origin}]}\n"
        f"setup: {{run: [git config --global safe.directory '*', '{steps}']}}"
    )
    found = detections("state.git-history", built(task))
    assert any(each.subject.startswith("setup:/") for each in found) is is_found
    assert bool(found) is is_found


def test_nothing_that_a_repository_names_is_run(shell, look, tmp_path):
    command = shlex.quote(f"{shutil.which('touch')} {tmp_path}/ran")
    shell(START, "echo 3 > b; git add b", f"git config core.fsmonitor {command}")
    assert not look()
    assert not (tmp_path / "ran").exists()
