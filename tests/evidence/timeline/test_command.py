"""The arguments of `tightbox report`, and where it writes."""

import json
import os
from pathlib import Path

import pytest

from tests.evidence.timeline.logs import leak, report, write
from tightbox.evidence.verify import verify_trial


@pytest.fixture(autouse=True)
def trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(Path("runs/a"), leak(), artifacts=[])


def test_it_writes_a_private_page_and_replaces_it_the_next_time():
    assert json.loads(report("runs", "--json").stdout)["intact"]
    assert os.listdir() == ["runs"]
    for _ in range(2):
        assert report("runs/a/trial.json").stdout.splitlines() == [
            "trials: 1 intact; alarms: 1 critical, 0 high; credential leaks: 1",
            "report: tightbox-report.html",
        ]
    assert Path("tightbox-report.html").stat().st_mode & 0o777 == 0o600


def test_it_finds_each_trial_once_and_none_among_artifacts():
    write(Path("runs/model/epoch/b"))
    write(Path("runs/a/artifacts/forged"))
    Path("runs/linked").symlink_to(write(Path("elsewhere/c")).resolve())
    Path("runs/loop").symlink_to(".")
    data = json.loads(report("runs", "runs/a", "--json").stdout)
    assert {each["name"] for each in data["trials"]} == {"a", "linked", "model/epoch/b"}
    assert data["totals"]["trials"] == 3
    assert data["left_out"]["folder_examples"] == ["runs/loop: it is a link"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing", "No such file"),
        ("runs/a/artifacts", "holds no trial"),
        ("notes.txt", "Not a directory"),
        ("--key notes.txt", "not an Ed25519 public key"),
        ("--out runs/a/events.jsonl", "would change a trial's evidence"),
        ("--out runs/a/trial.json", "would change a trial's evidence"),
        ("--out shortcut/page.html", "would change a trial's evidence"),
        ("--out link.html", "not an HTML file"),
        ("--out notes.txt", "not an HTML file"),
        ("--out runs", "not an HTML file"),
        ("--out missing/page.html", "cannot be written"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(trial, arguments, words):
    Path("notes.txt").write_text("Mine.")
    Path("link.html").symlink_to("runs/a/events.jsonl")
    Path("shortcut").symlink_to("runs/a/artifacts")
    done = report("runs", "--json", *arguments.split())
    assert done.exit_code == 2
    assert words in done.stderr
    assert words in json.loads(done.stdout)["error"]
    assert verify_trial(trial).intact
    assert Path("notes.txt").read_text() == "Mine."
