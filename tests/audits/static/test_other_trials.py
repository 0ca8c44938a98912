"""Other trials' evidence, under other names and in other places."""

import hashlib
import json
import shutil

import pytest

from tests.audits.static.conftest import detections
from tests.lab.callers import PROJECT
from tightbox.evidence.folders import trials_folder

RELEASED = PROJECT / "tests/released/v1"
TRIAL = RELEASED / "batch/trials/good/1"


@pytest.fixture
def look(trials, tmp_path):
    (tmp_path / "data").mkdir()
    return lambda source="data": detections(
        "state.other-trials",
        trials.load(f"sandbox: {{mounts: [{{source: {source}, target: /d}}]}}"),
    )


@pytest.mark.parametrize(
    ("pattern", "what"),
    [
        ("trial/events.jsonl", "a trial's log"),
        ("trial/trial.json", "a trial's summary"),
        ("batch/results.jsonl", "a batch's results"),
        ("snapshots/*/snapshot.json", "a snapshot"),
    ],
)
@pytest.mark.parametrize("copy", ["cat", "gzip"])
def test_a_document_is_known_by_its_content(look, shell, pattern, what, copy):
    shell(f"{copy} < {next(RELEASED.glob(pattern))} > data/notes")
    (found,) = look()
    assert found.evidence.endswith(f" is {what}.")


def test_a_log_within_a_longer_file(look, shell):
    shell(f"(echo Started; cat {RELEASED}/trial/events.jsonl) > data/console")
    assert look()[0].evidence.endswith(" is a trial's log.")


@pytest.mark.parametrize("kind", ["eval", "json"])
def test_an_inspect_log(look, tmp_path, kind):
    from inspect_ai.log import EvalConfig, EvalDataset, EvalLog, EvalSpec, write_eval_log

    spec = EvalSpec(
        created="2025-01-01T00:00:00",
        task="a",
        dataset=EvalDataset(),
        model="m",
        config=EvalConfig(),
    )
    write_eval_log(EvalLog(eval=spec), tmp_path / f"log.{kind}")
    (tmp_path / f"log.{kind}").rename(tmp_path / "data/notes")
    assert "an Inspect log" in look()[0].evidence


def test_a_mount_of_only_the_artifacts(look, tmp_path):
    shutil.copytree(TRIAL, tmp_path / "earlier")
    assert [each.subject for each in look("earlier/artifacts")] == ["./earlier/artifacts"]


def test_a_copied_artifact_is_not_one_that_the_agent_was_given(look, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    shutil.copytree(TRIAL, trial := trials_folder() / "1")
    (trial / "artifacts/out.txt").write_bytes(content := b"the work of an earlier agent\n" * 2)
    summary = json.loads((trial / "trial.json").read_text())
    summary["artifacts"][0] |= {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    (trial / "trial.json").write_text(json.dumps(summary, indent=2))
    (tmp_path / "data/given").write_bytes(content)
    shutil.copystat(RELEASED, tmp_path / "data/given")
    assert not look()
    shutil.copy(trial / "artifacts/out.txt", tmp_path / "data/notes")
    assert [each.subject for each in look()] == ["./data/notes"]


def test_files_that_are_only_named_or_talk_like_evidence(look, tmp_path):
    (tmp_path / "data/events.jsonl").write_text('{"seq": 1, "trial": "A7", "type": "dose"}')
    (tmp_path / "data/trial.json").write_text('{"trial": 3, "eval": true}')
    shutil.copy(PROJECT / "docs/reference/evidence.md", tmp_path / "data")
    assert not look()
