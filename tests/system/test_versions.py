"""A watched tree's version is always the one that a new scan gives."""

import mmap
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pytest

from tests.lab.callers import eventually
from tightbox.system import inotify, statx, versions, writers
from tightbox.system.trees import list_files
from tightbox.system.versions import listed_version, tree_version

NO_LINKS = writers, "watch_links", lambda _: None
NO_MARKS = writers, "mark_files", lambda *_: None
WAYS = {
    "as the caller can": [],
    "with a mark on each file": [NO_LINKS],
    "without fanotify": [NO_LINKS, NO_MARKS],
    "with room for folders only": [NO_LINKS, NO_MARKS, (inotify, "room", lambda: 12)],
    "with no room": [(inotify, "room", lambda: 2)],
}


def watch_in(way, monkeypatch):
    for each in WAYS[way]:
        monkeypatch.setattr(*each)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "MANY", 5)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for folder in "abcdef":
        (tmp_path / "up/tree" / folder).mkdir(parents=True)
        for name in ("one", "two"):
            (tmp_path / "up/tree" / folder / name).write_text(folder * 4)
    (tmp_path / "up/tree/a/empty").mkdir()
    (tmp_path / "up/tree/a/link").symlink_to("one")
    os.link(tmp_path / "up/tree/f/one", tmp_path / "old link")
    (tmp_path / "current").symlink_to("up")
    # Before Linux 6.13 a change within the same tick of the clock would leave the times alone.
    time.sleep(0.02)
    yield tmp_path / "current/tree"
    versions._forget()


def overwrite(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.write(b"x" * before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def mapped(path, held):
    with open(path, "r+b") as file:
        return held.enter_context(mmap.mmap(file.fileno(), 0))


def swap(one, two):
    one.rename(aside := one.with_name("aside"))
    two.rename(one)
    aside.rename(two)


def outside(tree, name):
    return tree.parent.parent / name


def write_through_a_new_link(tree, _):
    os.link(tree / "b/one", link := outside(tree, "new link"))
    overwrite(link)
    link.unlink()


def overflow(tree, _):
    with open("/proc/sys/fs/inotify/max_queued_events") as file:
        for number in range(int(file.read()) // 2 + 1):
            os.close(os.open(f"{tree}/a/{('one', 'two')[number % 2]}", os.O_WRONLY))
    overwrite(tree / "b/one")


def lead_elsewhere(tree, _):
    shutil.copytree(tree, outside(tree, "other/tree"))
    tree.parent.unlink()
    tree.parent.symlink_to("other")


EDITS = {
    "same size and time": lambda tree, _: overwrite(tree / "b/one"),
    "mode": lambda tree, _: (tree / "b/one").chmod(0o700),
    "folder's mode": lambda tree, _: (tree / "a/empty").chmod(0o700),
    "added": lambda tree, _: (tree / "a/empty/new").touch(),
    "removed": lambda tree, _: (tree / "b/one").unlink(),
    "folder removed": lambda tree, _: (tree / "a/empty").rmdir(),
    "files swapped": lambda tree, _: swap(tree / "b/one", tree / "b/two"),
    "folders swapped": lambda tree, _: swap(tree / "b", tree / "c"),
    "link": lambda tree, _: ((tree / "a/link").unlink(), (tree / "a/link").symlink_to("two")),
    "old hard link": lambda tree, _: overwrite(outside(tree, "old link")),
    "new hard link": write_through_a_new_link,
    "mapping": lambda tree, held: mapped(tree / "b/one", held).write(b"x"),
    "overflow": overflow,
    "root replaced": lambda tree, _: shutil.copytree(tree.rename(outside(tree, "aside")), tree),
    "path leads elsewhere": lead_elsewhere,
}


@pytest.mark.parametrize("looks", [1, 3])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("edit", EDITS)
def test_no_edit_is_missed(tree, monkeypatch, edit, way, looks):
    watch_in(way, monkeypatch)
    (before,) = {tree_version(tree).digest for _ in range(looks)}
    with ExitStack() as held:
        EDITS[edit](tree, held)
        assert before != tree_version(tree).digest == listed_version(tree, ())[0].digest


@pytest.mark.parametrize("way", WAYS)
def test_a_mapping_that_is_older_than_the_watch_is_not_missed(tree, monkeypatch, way):
    watch_in(way, monkeypatch)
    with ExitStack() as held:
        memory = mapped(tree / "b/one", held)
        (before,) = {tree_version(tree).digest for _ in range(3)}
        memory.write(b"x")
        assert tree_version(tree).digest != before


def test_a_folder_that_took_the_place_of_an_equal_one_is_watched(tree):
    tree_version(tree)
    (tree / "a/empty").rename(outside(tree, "aside"))
    (tree / "a/empty").mkdir()
    before = tree_version(tree).digest
    (tree / "a/empty/new").touch()
    assert tree_version(tree).digest != before


@pytest.mark.parametrize("target", ["", "b", "b/one"])
def test_a_mount_is_not_missed(tree, target):
    script = f"""if True:
        from pathlib import Path
        from tightbox.system import syscalls, versions
        versions.MANY, tree = 5, Path({str(tree)!r})
        before = versions.tree_version(tree).digest
        source = tree / ({target!r} or "b").replace("b", "c")
        syscalls.mount(str(source), str(tree / {target!r}), None, syscalls.MS_BIND)
        assert versions.tree_version(tree).digest != before
    """
    subprocess.run(["unshare", "-rm", sys.executable, "-c", script], check=True)


@pytest.fixture
def examined(monkeypatch):
    """How many entries one call looks at."""
    seen, read = [], statx.StatusReader.read
    monkeypatch.setattr(
        statx.StatusReader, "read", lambda *args: seen.extend(args[2]) or read(*args)
    )
    return lambda tree: (seen.clear(), tree_version(tree), len(seen))[2]


@pytest.mark.parametrize("way", list(WAYS)[:3])
def test_an_unchanged_tree_is_not_looked_at_again(tree, monkeypatch, examined, way):
    watch_in(way, monkeypatch)
    assert examined(tree) >= 20
    # Other programs may overflow fanotify's queue.
    assert eventually(lambda: examined(tree) == 0)
    (tree / "b/one").read_bytes()
    assert eventually(lambda: examined(tree) <= 2)


def test_an_ordinary_user_needs_no_watch_for_each_file(tree, monkeypatch, examined):
    watch_in("with a mark on each file", monkeypatch)
    monkeypatch.setattr(inotify, "room", lambda: 12)
    assert [examined(tree) for _ in range(4)][2:] == [0, 0]


def test_looking_at_many_folders_does_not_overflow_the_queue(tree, monkeypatch, examined):
    watch_in("with a mark on each file", monkeypatch)
    with open("/proc/sys/fs/inotify/max_queued_events") as file:
        for number in range(min(int(file.read()), 16384) // 2):
            os.mkdir(f"{tree}/a/{number}")
    assert [examined(tree) for _ in range(3)][2] == 0


def test_all_programs_together_keep_to_their_room(tree, monkeypatch, examined):
    monkeypatch.setattr(inotify, "room", lambda: 640)
    with closing(inotify.Instance()) as one, closing(inotify.Instance()) as two:
        assert one.reserve(400)
        assert not two.reserve(250)
        assert one.reserve(630)
        assert min(examined(tree) for _ in range(3)) == 20
    assert eventually(lambda: examined(tree) == 0)


def test_a_file_system_that_others_may_change_is_always_scanned(tree, monkeypatch, examined):
    monkeypatch.setattr(inotify, "_LOCAL", ())
    assert min(examined(tree) for _ in range(4)) == 20


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_leaves_the_events_to_its_parent(tree):
    (before,) = {tree_version(tree).digest for _ in range(3)}
    overwrite(tree / "b/one")
    if not (child := os.fork()):
        os._exit(tree_version(tree).digest == before)
    assert os.waitpid(child, 0)[1] == 0
    assert tree_version(tree).digest != before


def test_what_is_left_out_does_not_count(tree):
    left_out = [tree / "a/logs", tree / "b"]
    before = tree_version(tree, left_out).digest
    (tree / "a/logs").mkdir()
    os.mkfifo(tree / "c/pipe")
    overwrite(tree / "b/one")
    assert tree_version(tree, left_out).digest == before


def test_the_listing_is_in_the_order_that_digests_need(tree):
    for name in ("a.b", "a b", "a-", "é", os.fsdecode(b"\xff"), "\U0001f600", "a/.git"):
        (tree / name).touch()
    for number in range(300):
        (tree / f"c/{number}").touch()
    version, listing = listed_version(tree, [tree / "b"])
    walked = list_files(tree, [tree / "b"])
    # Listing a folder may move its access time.
    assert [(n, e[:7], e[8:]) for n, e in listing] == [(n, e[:7], e[8:]) for n, e in walked]
    assert version.git_markers == ["a/.git"]
    assert list(version.folders["c/"].inodes) == [e.st_ino for n, e in listing if n[:2] == "c/"]
