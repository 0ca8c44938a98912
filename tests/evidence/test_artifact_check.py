import hashlib
import os
import shutil
import subprocess

import pytest

from tests.evidence.trials import write_trial
from tightbox.evidence.verify import MAX_ARTIFACT_PROBLEMS, verify_trial

FILES = {"top.txt": b"top", "out/deep/a.bin": b"\0\1", "out/\udcff\n": b""}


def listed(path, content=b""):
    return {"path": path, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


@pytest.fixture
def artifacts(folder):
    write_trial(folder, artifacts=[listed(*each) for each in FILES.items()])
    for name, content in FILES.items():
        path = folder / "artifacts" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    assert verify_trial(folder).problems == ()
    return folder / "artifacts"


def move_and_link(path):
    path.symlink_to(path.rename(path.parents[1] / "moved"))


@pytest.mark.parametrize(
    ("name", "tamper", "problem"),
    [
        ("top.txt", lambda path: path.write_bytes(b"pot"), "was changed"),
        ("top.txt", lambda path: os.truncate(path, 1 << 40), "was changed"),
        ("top.txt", os.unlink, "is missing"),
        ("top.txt", lambda path: (path.unlink(), os.mkfifo(path)), "is not a regular file"),
        ("top.txt", move_and_link, "is not a regular file"),
        ("out", move_and_link, "is not a folder"),
        ("out/deep", shutil.rmtree, "is missing"),
        ("out/new", lambda path: path.touch(), "was added"),
        ("new", os.mkdir, "was added"),
        ("", move_and_link, "is not a folder"),
        ("", shutil.rmtree, "is missing"),
    ],
)
def test_tampering_is_named(artifacts, folder, name, tamper, problem):
    tamper(artifacts / name)
    [found] = verify_trial(folder).problems
    assert found.startswith(f"{(artifacts / name).relative_to(folder)} {problem}")


def test_a_folder_of_junk_gets_a_short_safe_answer(artifacts, folder):
    for number in range(50):
        (artifacts / f"\x1b[2J{number}").touch()
    before = len(os.listdir("/proc/self/fd"))
    problems = verify_trial(folder).problems
    assert len(problems) == MAX_ARTIFACT_PROBLEMS
    assert all(each.isprintable() for each in problems)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_path_longer_than_the_kernel_takes_is_checked(folder):
    write_trial(folder, artifacts=[listed("name/" * 1500 + "file")])
    here = os.open(folder / "artifacts", os.O_RDONLY)
    try:
        for _ in range(1500):
            os.mkdir("name", dir_fd=here)
            previous, here = here, os.open("name", os.O_RDONLY, dir_fd=here)
            os.close(previous)
        assert not verify_trial(folder).intact
        os.mknod("file", dir_fd=here)
        assert verify_trial(folder).intact
    finally:
        os.close(here)
        subprocess.run(["rm", "-rf", folder], check=True)


@pytest.mark.parametrize(
    "entries",
    [
        None,
        [{"path": "a"}],
        [listed("../trial.json")],
        [listed("/a")],
        [listed("a\0")],
        [listed("\ud800")],
        [listed("a"), listed("a/b")],
    ],
)
def test_a_malformed_list_is_a_problem(folder, entries):
    [problem] = verify_trial(write_trial(folder, artifacts=entries)).problems
    assert "malformed" in problem


def test_an_empty_folder_may_be_dropped(folder):
    (write_trial(folder, artifacts=[]) / "artifacts").rmdir()
    assert verify_trial(folder).intact


def test_a_summary_with_no_list_does_not_cover_the_folder(sealed):
    (sealed / "artifacts" / "any").touch()
    assert verify_trial(sealed).intact
