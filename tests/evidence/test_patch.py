import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightbox.evidence.patch import (
    EXECUTABLE,
    FILE,
    LINK,
    Version,
    file_patch,
    git_accepts,
    line_edits,
)

LINES = [
    b"a\n",
    b"b\n",
    b"\n",
    b"a\r\n",
    b"\r",
    b"\f",
    b"\xff\n",
    b"-- a\n",
    b"\\ No\n",
    b"a",
    b" ",
]
ODD = [" ", "\t", "\n", "\r", '"', "\\", "é", "\udcff", "\x7f", "a", "b/", "-", ".", "\x01"]

texts = st.lists(st.sampled_from(LINES), max_size=40).map(b"".join)
files = st.builds(Version, texts | st.binary(max_size=200), st.sampled_from([FILE, EXECUTABLE]))
links = st.builds(Version, st.sampled_from([b"x", b"../y z", b"a\nb\n", b"\xff"]), st.just(LINK))
versions = st.none() | files | links
names = st.lists(st.sampled_from(ODD), min_size=1, max_size=5).map("".join)


def git_apply(folder, patch, *options):
    environment = {
        "PATH": os.environ["PATH"],
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CEILING_DIRECTORIES": str(folder.parent),
    }
    command = ["git", "-c", "core.protectHFS=true", "apply", *options]
    return subprocess.run(command, input=patch, cwd=folder, env=environment, capture_output=True)


def write_tree(folder, tree):
    for name, version in tree.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if version.mode == LINK:
            os.symlink(version.content, path)
        else:
            path.write_bytes(version.content)
            path.chmod(version.mode & 0o777)


def read_tree(folder):
    tree = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            tree[name] = Version(os.readlink(bytes(path)), LINK)
        elif path.is_file():
            tree[name] = Version(
                path.read_bytes(), EXECUTABLE if os.access(path, os.X_OK) else FILE
            )
    return tree


def check_applies(before, after):
    paths = sorted(before | after)
    patch = b"".join(file_patch(path, before.get(path), after.get(path)) for path in paths)
    assert bool(patch) == (before != after)
    with tempfile.TemporaryDirectory() as name:
        write_tree(Path(name), before)
        result = git_apply(Path(name), patch)
        assert result.returncode == 0 or not patch, result.stderr
        assert read_tree(Path(name)) == after
    return patch


@settings(max_examples=150)
@given(st.lists(st.tuples(names, versions, versions), max_size=5))
def test_git_applies_any_change(changes):
    named = [(f"{number}{name}", *pair) for number, (name, *pair) in enumerate(changes)]
    named = [each for each in named if git_accepts(each[0], FILE)]
    check_applies(
        {name: before for name, before, _ in named if before},
        {name: after for name, _, after in named if after},
    )


def test_git_applies_scattered_edits():
    chance, before, after = random.Random(1), {}, {}
    for name in map(str, range(200)):
        lines = chance.choices(LINES[: chance.randint(2, len(LINES))], k=80)
        before[name] = Version(b"".join(lines), FILE)
        for place in chance.sample(range(81), 4):
            lines[place : place + chance.randrange(3)] = chance.choices(
                LINES, k=chance.randrange(3)
            )
        after[name] = Version(b"".join(lines), FILE)
    check_applies(before, after)


def test_a_file_and_a_folder_can_swap():
    file = Version(b"x\n", FILE)
    check_applies({"a": file, "b/c": file}, {"a/c": file, "b": file})


def test_a_small_edit_reads_as_git_would_write_it():
    old = b"".join(b"%d\n" % number for number in range(1, 21))
    patch = file_patch("n", Version(old, FILE), Version(old.replace(b"10\n", b"ten\n"), FILE))
    assert patch.endswith(
        b" 100644\n--- a/n\n+++ b/n\n@@ -7,7 +7,7 @@\n 7\n 8\n 9\n-10\n+ten\n 11\n 12\n 13\n"
    )


def test_a_binary_patch_can_be_reversed(tmp_path):
    before, after = (Version(b"\0" + random.randbytes(5000), FILE) for _ in range(2))
    write_tree(tmp_path, {"a": after})
    assert git_apply(tmp_path, file_patch("a", before, after), "--reverse").returncode == 0
    assert read_tree(tmp_path) == {"a": before}


@pytest.mark.parametrize("count", [30_000, 300_000])
def test_texts_that_are_hard_to_match_become_one_hunk(count):
    chance = random.Random(1)
    old, new = (Version(b"".join(chance.choices(LINES[:2], k=count)), FILE) for _ in range(2))
    began = time.process_time()
    assert check_applies({"a": old}, {"a": new}).count(b"@@ -") == 1
    assert time.process_time() - began < 5


@given(*[st.text("abc", max_size=12)] * 2)
def test_edits_are_the_fewest(old, new):
    longest = [0] * (len(new) + 1)
    for letter in old:
        above = longest[:]
        for at, other in enumerate(new):
            longest[at + 1] = above[at] + 1 if letter == other else max(above[at + 1], longest[at])
    edits, result = line_edits(old, new), old
    for edit in reversed(edits):
        result = result[: edit.old_start] + new[slice(*edit[2:])] + result[edit.old_end :]
    assert result == new
    assert sum(edit.old_end - edit.old_start for edit in edits) == len(old) - longest[-1]


@pytest.mark.parametrize("mode", [FILE, LINK])
@pytest.mark.parametrize(
    "path",
    [
        *[".git", "a/.GiT/config", "git~1/x", "GIT~1", ".git. /x", ".git:x", "a\\.git", ".git\\x"],
        *[".g\u200cit/x", "../a", "a/./b", "a" * 256, ".gitignore", ".github/x", "a.git", "git~2"],
        *[".gitmodules", "a/.GITMODULES", ".gitmodules/a", ".gitmodules .", "gitmod~4", "gitmod~5"],
        *["gi7eba~1", "gi7e~123", "~1234567", "~1", "gi7eba~12", "a\\b", "...", "-", "dev/null"],
    ],
    ids=lambda path: ascii(path[:20]),
)
def test_a_path_is_accepted_just_if_git_takes_it(tmp_path, path, mode):
    (folder := tmp_path / "work").mkdir()
    result = git_apply(folder, file_patch(path, None, Version(b"x", mode)))
    assert git_accepts(path, mode) == (result.returncode == 0), result.stderr


def test_what_no_patch_can_name_is_refused():
    assert not any(git_accepts(path, FILE) for path in ("", "/a", "a//b", "a/", "a\0", "\ud800"))
    assert not git_accepts("a", 0o160000)
