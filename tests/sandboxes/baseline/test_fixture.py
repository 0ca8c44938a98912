import json
import logging
import mmap
import os
import random
import shutil
import stat
import time

import pytest

from tests.lab.callers import eventually
from tightbox.sandboxes import stamps
from tightbox.sandboxes.baseline import ahead, fixture
from tightbox.sandboxes.baseline.copies import cached_fixture
from tightbox.sandboxes.cache import cached, remove_tree
from tightbox.sandboxes.manifest import differences
from tightbox.system import progress, versions
from tightbox.system.trees import content_digest, content_of, list_files

EDITED = "sandbox: {workspace: ./edited}\n"
OWNER = os.geteuid(), os.getegid()


@pytest.fixture(params=["small", "large"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if request.param == "large":
        for module in (versions, stamps):
            monkeypatch.setattr(module, "MANY", 3)
    (tmp_path / "source/data").mkdir(parents=True)
    for name in ("data/big", "note", *(f"data/{number}" for number in range(12))):
        (tmp_path / "source" / name).write_text(name)
    yield tmp_path / "source"
    versions._forget()


@pytest.fixture
def read(monkeypatch):
    """The names of the files whose bytes have been copied and hashed."""
    names, copy_rest = [], fixture._Writer._copy_rest

    def counting(self, original, copy):
        if os.lseek(original, 0, os.SEEK_CUR) == 0:
            names.append(os.path.basename(os.readlink(f"/proc/self/fd/{original}")))
        return copy_rest(self, original, copy)

    monkeypatch.setattr(fixture._Writer, "_copy_rest", counting)
    return names


def copy_of(source, left_out=()):
    (entry := cached_fixture(source, OWNER, left_out)).release()
    return entry.path


def state(folder):
    return {
        name: (each.st_mode, each.st_mtime_ns, content_of(f"{folder}/{name}", each.st_mode))
        for name, each in list_files(folder)
    }


def test_an_edit_copies_only_itself(source, read):
    inode = (copy_of(source) / "files/data/big").stat().st_ino
    read.clear()
    (source / "note").write_text("NOTE")
    entry = copy_of(source)
    assert read == ["note"]
    assert (entry / "files/data/big").stat().st_ino == inode
    assert state(entry / "files") == state(source)


@pytest.mark.parametrize("holder", ["trial", "snapshot"])
def test_a_version_that_is_needed_stays_as_it_was(source, read, holder):
    old, before = cached_fixture(source, OWNER, ()), state(source)
    if holder == "snapshot":
        old.pin(source)
        old.release()
    read.clear()
    (source / "note").write_text("NOTE")
    new = copy_of(source)
    assert read == ["note"]
    assert (state(old.path / "files"), state(new / "files")) == (before, state(source))
    assert stamps.is_whole(old.path)
    # gzip would refuse the file.
    assert (new / "files/data/big").stat().st_nlink == 1
    if holder == "trial":
        old.release()


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("looks", [1, 5])
def test_damage_to_the_cache_is_not_kept(source, looks, is_edited):
    (entry,) = {copy_of(source) for _ in range(looks)}
    time.sleep(0.02)
    os.link(entry / "files/data/big", link := source.with_name("link"))
    link.write_text("DATA/BIG")
    if is_edited:
        (source / "note").write_text("NOTE")
    assert state(copy_of(source) / "files") == state(source)


def test_tasks_that_are_shown_other_parts_keep_their_own_copies(source, read):
    both = [copy_of(source), copy_of(source, [source / "data"])]
    read.clear()
    assert [copy_of(source), copy_of(source, [source / "data"])] == both
    assert not read


def test_any_series_of_edits_gives_what_a_first_copy_gives(source):
    chance = random.Random(0)
    makers = (
        lambda path: path.write_bytes(chance.randbytes(4)),
        lambda path: path.mkdir(),
        lambda path: (path.mkdir(), (path / "x").touch()),
        lambda path: path.symlink_to("../data"),
        lambda path: shutil.copytree(source / "data", path, symlinks=True),
        lambda path: None,
    )
    for _ in range(25):
        folders = [n for n, e in list_files(source) if stat.S_ISDIR(e.st_mode) and n[0] != "d"]
        (parent := source / chance.choice(["", *folders])).chmod(0o755)
        path = parent / chance.choice("xy")
        remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink(True)
        chance.choice(makers)(path)
        parent.chmod(chance.choice([0o755, 0o555]))
        entry = copy_of(source)
        assert state(entry / "files") == state(source)
        assert (entry / "digest").read_text() == content_digest(source, list_files(source))
        assert not list(differences(entry))


def while_copying(monkeypatch, edit):
    edits = [edit]
    monkeypatch.setattr(fixture, "_wait_for_tick", lambda _: edits and edits.pop()())


@pytest.mark.parametrize("name", ["", "data"])
def test_a_folder_that_stood_in_during_a_copy_does_not_come_back(source, monkeypatch, name):
    folder, aside = source / name, source.with_name("aside")
    time.sleep(0.02)
    other = shutil.copytree(folder, source.with_name("other"))
    next(other.rglob("big")).write_text("other")
    while_copying(monkeypatch, lambda: (folder.rename(aside), other.rename(folder)))
    copy_of(source)
    folder.rename(other)
    aside.rename(folder)
    assert state(copy_of(source) / "files") == state(source)


def test_a_file_may_go_during_a_copy(source, monkeypatch):
    while_copying(monkeypatch, (source / "note").unlink)
    assert state(copy_of(source) / "files") == state(source)


@pytest.mark.parametrize("source", ["large"], indirect=True)
@pytest.mark.parametrize("mishap", [None, "file", "folder", "hint", "process"])
def test_a_new_program_has_the_copy_scanned_meanwhile(source, monkeypatch, mishap):
    monkeypatch.setattr(stamps, "_VERY_MANY", 3)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    entry = copy_of(source)
    versions._forget()
    time.sleep(0.02)
    match mishap:
        case "file":
            (entry / "files/data/big").write_text("DATA/BIG")
        case "folder":
            (entry / "files/data/new").mkdir()
        case "hint":
            (entry / "stamp-folders").write_text('[""]')
        case "process":
            monkeypatch.setattr(ahead, "_MODULE", "missing")
    roots, scan = [], versions._Scanner.scan
    monkeypatch.setattr(
        versions._Scanner, "scan", lambda s, *a, **k: roots.append(s.root) or scan(s, *a, **k)
    )
    assert state(copy_of(source) / "files") == state(source)
    assert (f"{entry}/files/" in roots) == bool(mishap)
    (entry / "files/data/big").write_text("DATA/BIG")
    assert state(copy_of(source) / "files") == state(source)


def test_a_second_write_to_a_mapped_page_is_seen(source):
    with open(source / "note", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        for text in (b"one.", b"two.", b"six."):
            memory[:] = text
            assert (copy_of(source) / "files/note").read_bytes() == text


def test_no_file_is_read_within_the_tick_of_its_last_edit(source, monkeypatch):
    ages = []
    monkeypatch.setattr(fixture, "_TICK", 0.2)
    monkeypatch.setattr(
        fixture, "date_next_write", lambda file: ages.append(time.time() - os.stat(file).st_ctime)
    )
    copy_of(source)
    assert min(ages) > 0.19


def test_only_a_long_build_shows_progress(source, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tightbox.system.progress")
    monkeypatch.setattr(progress, "_show", progress._log)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 60)
    copy_of(source)
    assert not caplog.messages
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(fixture, "_wait_for_tick", lambda _: eventually(lambda: "%" in caplog.text))
    (source / "note").write_text("NOTE")
    copy_of(source)
    assert f"copying {source}: 0% after" in caplog.text
    assert caplog.messages[-1].startswith(f"copying {source}: done in ")
    cached("setups", "key", lambda _: eventually(lambda: "setup" in caplog.messages[-1])).release()
    assert caplog.messages[-1].startswith("running setup: done in ")


def test_the_command_line_shows_progress_beside_its_json(caller):
    folders = [caller.mkdir(name) for name in ("edited", "edited/shut")]
    for name in ("note", "shut/kept", "shut/other"):
        caller.write(f"edited/{name}", "old ")
    folders[1].chmod(0o555)
    printed = caller.python(f"""
        import sys
        from tightbox.cli.main import main
        from tightbox.system import progress
        progress._QUIET_SECONDS, sys.stderr = 0.0001, open("errors", "w")
        sys.argv = ["tightbox", "build", "{caller.task(EDITED)}", "--json"]
        main()
    """)
    assert json.loads(printed)["baseline_digest"]
    assert "tightbox: copying " in (caller.folder / "errors").read_text()
    caller.write("edited/shut/other", "new")
    assert caller.shell(EDITED, "cat note shut/*").stdout == "old old new"
