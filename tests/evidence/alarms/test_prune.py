import json
import os
import time

import pytest
from typer.testing import CliRunner

from tests.evidence.alarms.sinks import Log
from tightbox import Batch, BatchTrial
from tightbox.cli.main import app
from tightbox.evidence.folders import LOG_NAME, trials_folder


def prune(*arguments):
    return CliRunner().invoke(app, ["prune", *map(str, arguments)])


def aged(log, days):
    then = time.time() - days * 86400
    os.utime(log.folder / LOG_NAME, (then, then))
    return log


def names_in(folder):
    return sorted(os.listdir(folder))


def test_by_age_and_then_by_size_oldest_first():
    for name, days in (("a", 1), ("b", 40), ("c", 9), ("d", 5)):
        log = aged(Log(trials_folder() / name).end(), days)
        (log.folder / "artifacts/data").write_bytes(bytes(10_000))
    assert "Would remove 1 trial" in prune("--older-than", "30d", "--dry-run").stdout
    assert names_in(trials_folder()) == ["a", "b", "c", "d"]
    prune("--older-than", "30d")
    assert names_in(trials_folder()) == ["a", "c", "d"]
    prune("--max-size", "25KB")
    assert names_in(trials_folder()) == ["a", "d"]


def test_what_is_running_undelivered_or_not_a_trial_stays(program, hook, tmp_path):
    runs, outside = tmp_path / "runs", Log(tmp_path / "outside").end().folder
    (Log(runs / "done").end().folder / "artifacts/link").symlink_to(outside)
    (Log(runs / "shared").end().folder / "notes.txt").touch()
    running = Log(runs / "running")
    (runs / "link").symlink_to(outside)
    (runs / "other").mkdir()
    (runs / "other" / LOG_NAME).write_text('{"seq": 1}\n')
    hook.status = 503
    program.folder = runs
    program.send_to(hook.sink())
    (owing := program.trial()).deny()
    owing.end()
    program.exit()

    result = json.loads(prune(runs, "--max-size", "1B", "--json").stdout)
    running.end()
    reasons = sorted(each["reason"] for each in result["kept"])
    assert reasons == ["other-files", "running", "undelivered-alarms"]
    assert names_in(runs) == [owing.folder.name, "link", "other", "running", "shared"]
    assert (outside / LOG_NAME).exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Say what to remove"),
        ("--older-than 30", "has no unit"),
        ("--max-size 5G", "Write 5GB or 5GiB"),
        ("no-such-folder --older-than 1d", "cannot be read"),
    ],
)
def test_bad_input(arguments, cause):
    result = prune(*arguments.split())
    assert result.exit_code == 2
    assert cause in result.stderr


def test_notes_a_graders_source_and_a_part_of_a_trial_are_not_removed(tmp_path):
    runs = tmp_path / "runs"
    noted = Log(runs / "noted").end()
    (noted.folder.rename(runs / noted.id) / "findings.md").touch()
    (source := Log(runs / "task").end().folder / "grader").mkdir()
    (source / "score.py").touch()
    graded = Log(runs / "graded").end().folder
    Log(graded / "grader").end()
    prune(graded, "--max-size", "1B")
    assert (graded / "grader" / LOG_NAME).exists()
    prune(runs, "--max-size", "1B")
    assert names_in(runs) == [noted.id, "task"]
    assert "holds no trial, batch or eval" in prune(source, "--max-size", "1B").stdout


def test_an_evals_samples_are_pruned_and_a_folder_of_the_users_is_not_entered(tmp_path):
    for name in ("eval-1", "keep"):
        folder = Log(tmp_path / "runs" / name / "sample").end().folder
        (folder / "trial.json").write_text('{"v": 1, "labels": {"eval": "eval-1"}}')
    prune(tmp_path / "runs", "--max-size", "1B")
    assert [names_in(tmp_path / "runs" / name) for name in ("eval-1", "keep")] == [[], ["sample"]]


@pytest.mark.parametrize("given", ["runs", "runs/batch"])
def test_a_batch_loses_its_evidence_once_it_has_ended_and_keeps_its_results(boxes, given):
    out, kept = boxes.folder / "runs/batch", []
    arguments = boxes.folder / given, "--max-size", "1KiB", "--json"

    def meanwhile(_):
        kept.extend(each["reason"] for each in json.loads(prune(*arguments).stdout)["kept"])

    trials = [BatchTrial(boxes.task("grader: echo 1"), "echo hello", id) for id in "ab"]
    Batch(trials, out, on_result=meanwhile).run()
    assert set(kept) == {"running"}
    result = json.loads(prune(*arguments).stdout)
    assert (len(result["removed"]), result["size_left"]) == (2, 0)
    assert not list(out.rglob(LOG_NAME))
    again = Batch(trials, out).run()
    assert (again.resumed, again.mean_score) == (2, 1)
