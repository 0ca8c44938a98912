import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tightbox.sandboxes import stamps
from tightbox.sandboxes.cache import cached, find
from tightbox.sandboxes.manifest import write_manifest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_concurrent_first_uses_build_once():
    builds = []

    def fill(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "done").touch()

    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(lambda _: cached("things", "key", fill), range(8)))
    assert len(builds) == 1
    assert all((entry.path / "done").exists() for entry in entries)


def test_a_failed_build_is_never_used():
    def fail(folder):
        (folder / "half").touch()
        raise OSError

    with pytest.raises(OSError):
        cached("things", "key", fail)
    assert not (cached("things", "key", lambda _: None).path / "half").exists()


def test_old_entries_are_removed_unless_they_are_in_use():
    entries = [cached("things", f"key{number}", lambda _: None) for number in range(6)]
    for age, entry in enumerate(entries):
        os.utime(f"{entry.path}.lock", (age, age))
    for entry in entries[1:]:
        entry.release()
    cached("things", "newest", lambda _: None)
    assert [entry.path.exists() for entry in entries] == [True, False, False, True, True, True]


def test_the_parts_of_images_are_kept_by_age_alone():
    entries = [cached("layers-of-a-test", f"key{number}", lambda _: None) for number in range(7)]
    for days, entry in zip((31, 29, 5, 4, 3, 2, 1), entries, strict=True):
        entry.release()
        os.utime(f"{entry.path}.lock", (time.time() - days * 24 * 3600,) * 2)
    cached("layers-of-a-test", "newest", lambda _: None)
    assert [entry.path.exists() for entry in entries] == [False] + [True] * 6


def fill_tree(entry):
    (entry / "files/a/empty").mkdir(parents=True)
    for name in ("files/a/one", "files/two", "digest"):
        (entry / name).write_text("text")
    write_manifest(entry, "files")
    # Before Linux 6.13 a change within the same tick of the clock would leave the times alone.
    time.sleep(0.02)


def overwrite(path):
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def overwrite_through_a_link(entry):
    os.link(entry / "files/two", other := entry.parent.with_name("backup"))
    overwrite(other)


def contents(entry):
    paths = (path for path in entry.rglob("*") if path.name not in ("stamp", "manifest"))
    return {path: (path.stat().st_mode, path.is_file() and path.read_text()) for path in paths}


DAMAGE = {
    "removed": lambda entry: (entry / "files/a/one").unlink(),
    "folder removed": lambda entry: (entry / "files/a/empty").rmdir(),
    "truncated": lambda entry: os.truncate(entry / "files/two", 0),
    "edited": lambda entry: overwrite(entry / "files/a/one"),
    "edited through a hard link": overwrite_through_a_link,
    "added": lambda entry: (entry / "files/a/empty/new").touch(),
    "added on top": lambda entry: (entry / "new").touch(),
    "mode": lambda entry: (entry / "files/two").chmod(0o700),
    "digest edited": lambda entry: overwrite(entry / "digest"),
    "manifest removed": lambda entry: (entry / "manifest").unlink(),
    "stamp cut": lambda entry: os.truncate(entry / "stamp", 9),
    "stamp and digest": lambda entry: [(entry / name).unlink() for name in ("stamp", "digest")],
    "emptied": lambda entry: (shutil.rmtree(entry), entry.mkdir()),
}


@pytest.mark.parametrize("uses", [1, 5], ids=["looked at", "watched"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(damage, uses):
    for _ in range(uses):
        (entry := cached("things", "key", fill_tree)).release()
    before = contents(entry.path)
    DAMAGE[damage](entry.path)
    assert find("things", "key") is None
    cached("things", "key", fill_tree).release()
    assert contents(entry.path) == before
    assert {path.name for path in entry.path.parent.iterdir()} == {"key", "key.lock"}


def test_a_file_that_two_entries_share_is_watched_for_both():
    one, two = (cached("things", key, fill_tree).path for key in ("one", "two"))
    shutil.copystat(two / "files/two", one / "files/two")
    (two / "files/two").unlink()
    os.link(one / "files/two", two / "files/two")
    for each in (one, two):
        stamps.write_stamp(each)
    assert all(stamps.is_whole(each) for each in (one, two) * 4)
    overwrite(two / "files/two")
    assert not any(map(stamps.is_whole, (one, two)))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_that_is_forked_during_a_look_can_look_too():
    path = cached("things", "key", fill_tree).path
    with stamps._lock:
        if not (child := os.fork()):
            os._exit(stamps._lock.locked() or not stamps.is_whole(path))
    assert os.waitpid(child, 0)[1] == 0


def test_a_program_that_comes_back_does_not_look_again(monkeypatch):
    for _ in range(4):
        cached("things", "key", fill_tree).release()
    monkeypatch.setattr(stamps, "_check", lambda _: pytest.fail("it looked"))
    find("things", "key").release()


@pytest.mark.parametrize("is_older", [False, True], ids=["restored", "of an older release"])
def test_an_entry_that_holds_the_same_is_kept(tmp_path, is_older):
    if is_older:
        (path := tmp_path / "tightbox/things/key").mkdir(parents=True)
        fill_tree(path)
    else:
        path = cached("things", "key", fill_tree).path
        shutil.copytree(path.rename(tmp_path / "saved"), path)
    find("things", "key").release()
    overwrite(path / "files/two")
    assert find("things", "key") is None


def test_after_a_restart_the_content_is_read_once(monkeypatch):
    # As after a power cut, the times say nothing.
    monkeypatch.setattr(stamps, "_times", lambda *_: "")
    kept, lost = (cached("things", key, fill_tree).path for key in ("kept", "lost"))
    overwrite(lost / "files/two")
    monkeypatch.setattr(stamps, "_boot", lambda: "the next")
    assert [stamps.is_whole(each) for each in (kept, lost)] == [True, False]
    monkeypatch.setattr(stamps, "_content", lambda *_: pytest.fail("it read"))
    assert stamps._check(kept)


def test_one_step_checks_an_entry_once_and_every_other_still_sees_its_damage():
    entry = cached("things", "key", fill_tree).path
    with stamps.checking_once(), ThreadPoolExecutor(1) as other:
        assert stamps.is_whole(entry)
        (entry / "files/two").unlink()
        assert stamps.is_whole(entry)
        assert not other.submit(stamps.is_whole, entry).result()
    assert not stamps.is_whole(entry)
