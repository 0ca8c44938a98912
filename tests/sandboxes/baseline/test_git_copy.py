"""A checkout whose repository lies elsewhere gets one of its own, with only its history."""

import os
import subprocess
import tarfile

import pytest

from tests.audits.static.conftest import detections
from tests.lab.trials import task_text
from tightbox import SandboxError
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.batches.plan import InputFolders, Requirements
from tightbox.batches.ray.upload import Packer
from tightbox.netpolicy.task import under_ceiling
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.trial.gather import gather_baseline

START = """
git() { command git -c protocol.file.allow=always -c user.name=a -c user.email=a@a.test "$@"; }
c() { echo $1 > a; git add a; git commit -qm $1; }
new() { git init -q -b main $INIT $1; (cd $1; c $1-one; c $1-two); }
later() { (cd $1; git checkout -qb later; c answer; git tag -am answer v9; echo x > a; git stash -q)
}
"""
STATE = (
    "git status --porcelain=v2 -b | grep -v '^# branch.[ua]'; git log --format=%H; git diff HEAD"
)
TREE = "new main; git -C main worktree add -qb work ../task/ws"
DIRTY = (
    "cd task/ws; echo staged > b; echo gone > 'c d'; git add .; rm c?d; echo edit >> a; "
    "echo new > e; git add -N e; echo loose > f; cd ../.."
)
WITH_SUBMODULE = "new lib; new main; (cd main; git submodule -q add ../lib lib; git commit -qm lib)"
KINDS = {
    "worktree": f"{TREE}; later main",
    "packed": f"{TREE}; later main; git -C main gc -q",
    "detached": "new main; git -C main worktree add -q --detach ../task/ws HEAD~; later main",
    "relative": f"{TREE}; echo gitdir: ../../main/.git/worktrees/ws > task/ws/.git",
    "sha256": f"INIT=--object-format=sha256; {TREE}",
    "split index": f"{TREE}; git -C task/ws update-index --index-version 4 --split-index",
    "sparse": f"{TREE}; (cd task/ws; mkdir x y; touch x/1 y/2; git add .; c three; "
    "git sparse-checkout set --sparse-index x)",
    "of a bare one": "new up; later up; git clone -q --bare up main; "
    "git -C main worktree add -q ../task/ws main",
    "of a shallow one": "new up; later up; git clone -q --depth 1 --no-single-branch -b main "
    "file://$PWD/up main; git -C main worktree add -q ../task/ws",
    "of a partial one": "new up; git -C up config uploadpack.allowfilter true; git clone -q "
    "--filter=blob:none file://$PWD/up main; git -C main worktree add -q ../task/ws",
    "separate": "new up; later up; git clone -q -b main --separate-git-dir main up task/ws",
    "shared": "new main; later main; git clone -q --shared -b main main task/ws",
    "reference": "new main; later main; git clone -q --reference main -b main "
    "file://$PWD/main task/ws",
    "no commit": "git init -q -b main --separate-git-dir main task/ws",
    "submodule": "new lib; new task; git -C task submodule -q add ../lib ws; later lib; "
    "git -C task/ws fetch -q",
    "with a submodule": f"{WITH_SUBMODULE}; later lib; git -C main worktree add -q ../task/ws; "
    "git -C task/ws submodule -q update --init",
}


def sh(folder, script, **options):
    options = {"cwd": folder, "env": {"PATH": os.defpath, "HOME": str(folder)}} | options
    command = ["sh", "-ec", START + script]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def task(tmp_path, boxes):
    def made(script, *parts):
        sh(tmp_path, script)
        (path := tmp_path / "task/task.yaml").write_text(
            task_text("sandbox: {workspace: ws}", *parts)
        )
        return load_task(path)

    return made


def given(task):
    """The cached workspace, and the baseline's digest."""
    baseline = gather_baseline(task)
    baseline.release()
    return baseline.files_of("fixture"), baseline.digest


def copy_of(task, folder):
    sh(folder, f"cp -r {given(task)[0]} copy")
    return folder / "copy"


@pytest.mark.parametrize("kind", KINDS)
def test_the_copy_has_the_same_state_and_nothing_more(task, tmp_path, kind):
    loaded = task(f"{KINDS[kind]}; {DIRTY}")
    state = STATE.partition(";")[0] if kind == "no commit" else STATE
    copy, expected = copy_of(loaded, tmp_path), sh(tmp_path / "task/ws", state)
    sh(tmp_path, "rm -rf main up lib task")
    assert sh(copy, state) == expected
    for git in copy.glob("**/.git"):
        assert "answer" not in sh(git, "git cat-file --batch-all-objects --batch | tr -cd a-z")
        assert len(sh(git, "git for-each-ref").splitlines()) <= 1
        assert not sh(git, f"grep -rl {tmp_path} . || true")
    held = sh(copy, "git cat-file --batch-all-objects --batch-check='%(objectname)'")
    needed = sh(copy, "git rev-list --objects --all --indexed-objects --missing=allow-any")
    assert set(held.split()) <= set(needed.split())
    sh(copy, "git fsck; git add -A; git commit -qm more")


@pytest.mark.parametrize("then", ["true", "git gc -q", "git gc -q; git tag -f v2/rc later"])
def test_only_tags_in_the_checkouts_history_come_along(task, tmp_path, then):
    tags = "git tag -am first v1 HEAD~; git tag v2/rc; git tag blob HEAD:a"
    lost = f"echo {'1' * 40} > .git/refs/tags/lost; echo junk > .git/refs/tags/junk"
    copy = copy_of(
        task(f"{TREE}; (cd main; {tags}); later main; cd main; {then}; {lost}"), tmp_path
    )
    assert sh(copy, "git tag").split() == (["v1"] if "-f" in then else ["v1", "v2/rc"])
    assert sh(copy, "git fsck; git describe").startswith("v1-1-g")
    assert "answer" not in sh(copy, "git cat-file --batch-all-objects --batch | tr -cd a-z")


def test_git_works_inside_and_the_patch_applies(caller):
    sh(caller.folder, f"{KINDS['with a submodule']}; {DIRTY}", **caller.options())
    workspace = caller.folder / "task/ws"
    state = f"{STATE}; git submodule status | cut -c-41"
    sh(
        workspace,
        "git config user.name a; git config user.email a@a.test",
        **caller.options(cwd=workspace),
    )
    expected = sh(workspace, state, **caller.options(cwd=workspace))
    script = f"{state}; echo fixed > a; git commit -qam fix"
    flags = "--workspace", workspace, "--patch", "fix.patch"
    done = caller.tightbox("run", caller.task(""), *flags, "--", "sh", "-ec", script)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr
    assert (
        sh(workspace, "git apply ../../fix.patch; cat a", **caller.options(cwd=workspace))
        == "fixed\n"
    )


def test_no_program_of_the_repository_runs_and_no_setting_leaks(task, tmp_path):
    secret, program = os.urandom(12).hex(), f"touch {tmp_path}/ran"
    keys = "core.fsmonitor filter.x.clean core.alternateRefsCommand remote.origin.uploadpack"
    loaded = task(
        f"""{KINDS["of a partial one"]}; {DIRTY}; cd main
        for key in {keys}; do git config $key '{program};'; done
        git config http.extraheader {secret}; echo '* filter=x' > .git/info/attributes
        printf '#!/bin/sh\\n{program}' > .git/hooks/post-index-change; chmod +x .git/hooks/*"""
    )
    copy = copy_of(loaded, tmp_path)
    assert not (tmp_path / "ran").exists()
    assert not sh(copy, f"grep -rl -e {secret} -e touch . || true")
    sh(tmp_path / "task/ws", "git status 2>&1 || true")
    assert (tmp_path / "ran").exists()


def test_the_digests_follow_head_and_the_index_and_nothing_else(task, tmp_path):
    loaded = task(f"{TREE}; echo b > task/ws/b")

    def after(script):
        sh(tmp_path, script)
        return *given(loaded), InputFolders(loaded).digests[0]

    first = after("")
    assert after("later main; git -C main gc -q; git -C task/ws read-tree HEAD") == first
    staged, committed = after("git -C task/ws add b"), after("git -C task/ws commit -qm b")
    assert len({*first, *staged, *committed}) == 9


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{TREE}; rm -r main/.git/worktrees", "leads to no git repository.*pruned"),
        (f"{TREE}; mv main moved", "git worktree repair"),
        ("new main; mkdir -p task/ws; echo gitdir: $PWD/main/.git > task/ws/.git", "belongs to"),
        ("new main; mkdir -p task/ws; ln -s $PWD/main/.git task/ws", "belongs to"),
        (
            f"{TREE}; mv task/ws other; git -C other worktree repair 2>&-; cp -r other task/ws",
            "belongs",
        ),
        (f"{TREE}; mkfifo main/.git/objects/pack/pack-a.idx", "no plain file"),
        (f"{TREE}; echo ref: refs/heads/../../x > main/.git/worktrees/ws/HEAD", "names no branch"),
        (f"{TREE}; rm -r main/.git/objects/??", "could not be copied"),
    ],
)
def test_a_broken_or_planted_link_is_refused(task, script, message):
    with pytest.raises(SandboxError, match=message):
        given(task(script))


def test_the_graders_repository_is_refused(task):
    script = "mkdir task; new task/grader; git -C task/grader worktree add -q ../ws"
    with pytest.raises(SandboxError, match="no agent may see"):
        given(task(script, "grader: {run: 'true', source: grader}"))


def test_links_deeper_down_are_left_unless_they_are_checkouts_of_their_own(task, tmp_path):
    loaded = task(
        f"{TREE}; new other; git -C main worktree add -q ../task/ws/sibling; cd task/ws; "
        "mkdir planted empty; touch empty/.git; echo gitdir: ../../../other/.git > planted/.git"
    )
    copy = copy_of(loaded, tmp_path)
    assert [each.parent for each in copy.glob("**/.git") if each.is_dir()] == [copy]


@pytest.mark.parametrize(
    "script",
    [
        TREE,
        KINDS["separate"],
        KINDS["shared"],
        "new main; new task/ws; cd task/ws/.git; rm -r objects; ln -s ../../../main/.git/objects",
        "new main; new task/own; git -C task/own worktree add -q ../ws/deep; "
        "echo $PWD/main/.git > task/own/.git/worktrees/deep/commondir",
    ],
)
def test_a_ceiling_bounds_where_history_comes_from(task, tmp_path, script):
    loaded, ceiling = task(script), tmp_path / "ceiling.yaml"
    ceiling.write_text("version: 1")
    (finding,) = unwaived_findings(under_ceiling(loaded, load_ceiling(ceiling)))
    assert f"takes its history from {tmp_path}/main" in finding.evidence
    ceiling.write_text("version: 1\nsandbox: {workspace: [main]}")
    assert not unwaived_findings(under_ceiling(loaded, load_ceiling(ceiling)))


def test_the_audit_judges_the_history_that_the_sandbox_gets(task, tmp_path):
    commit = f"echo ghp_{os.urandom(18).hex()} > t; git add t; c t; git rm -q t; c u"
    loaded = task(f"{TREE}; later main; cd main; {commit}")
    assert not detections("state.git-history", loaded)
    assert not detections("credentials.foreign-secrets", loaded)
    sh(tmp_path / "task/ws", commit)
    (found,) = detections("credentials.foreign-secrets", loaded)
    assert f"{tmp_path}/task/ws/" in found.evidence


def test_a_ray_node_is_sent_the_same_repository(task, tmp_path):
    loaded, stored = task(KINDS["worktree"]), []
    packer = Packer(Requirements(), lambda piece: stored.append(piece) or len(stored) - 1)
    for place, blob in packer.pack(loaded, None).files.items():
        (tmp_path / "sent.tar").write_bytes(b"".join(stored[each] for each in blob.pieces))
        with tarfile.open(tmp_path / "sent.tar") as archive:
            archive.extractall(f"{tmp_path}/node{place}", filter="tar")
    sh(tmp_path, f"diff -r node{tmp_path}/task/ws {given(loaded)[0]}")
