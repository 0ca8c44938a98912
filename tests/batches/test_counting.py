"""What a batch counts, and what it refuses to count."""

import asyncio
import io
import json
import tarfile

import pytest

from tests.batches.lists import lines_of
from tests.lab.callers import eventually
from tests.lab.sizes import SHORT_LIMIT
from tests.lab.trials import TOKEN
from tightbox import Batch, BatchError, BatchTrial, EvidenceError
from tightbox.batches.local import LocalRunner
from tightbox.batches.ray import download
from tightbox.batches.results import verify_batch
from tightbox.evidence.verify import trusted_keys
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial import agent, export, grader


@pytest.mark.parametrize("step", ["collect_artifacts", "grade"])
def test_interruption_after_the_command_is_not_the_agents_result(boxes, monkeypatch, step):
    reached, out = [], boxes.folder / "out"
    task = boxes.task('grader: {run: "cat a"}', "artifacts: [a]")
    batch = Batch([BatchTrial(task, "echo 1 > a")], out)

    async def linger(*_, **__):
        reached.append(step)
        await asyncio.sleep(60 if step == "grade" else SHORT_LIMIT)
        return {}

    async def interrupt():
        running = asyncio.create_task(batch.run_async())
        assert await asyncio.to_thread(eventually, lambda: reached, 60)
        running.cancel()
        await running

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(agent, step, linger)
        asyncio.run(interrupt())
    assert json.loads((out / "trials/1/1/trial.json").read_text())["ended_by"] == "interrupt"
    (result,) = batch.run().results
    assert (result.status, result.score, result.attempts) == ("completed", 1, 2)
    assert (out / result.folder / "artifacts/a").exists()


def test_grader_whose_sandbox_cannot_start_is_not_the_agents_failure(boxes, monkeypatch):
    def refuse(_):
        raise SandboxError("There is no room.")

    monkeypatch.setattr(grader._GraderTrial, "_real_secrets", refuse)
    trials = [BatchTrial(boxes.task('grader: {run: "echo 1"}'), "true")]
    (result,) = Batch(trials, boxes.folder / "out", retries=0).run().results
    assert (result.status, "There is no room" in result.problem) == ("sandbox-failed", True)


def test_command_that_the_time_limit_kept_from_starting_is_not_scored(boxes, monkeypatch):
    launch = agent.Trial.launch

    async def stall(trial, command):
        await trial.stopped.wait()
        return await launch(trial, command)

    monkeypatch.setattr(agent.Trial, "launch", stall)
    task = boxes.task("sandbox: {limits: {time: 0.1s}}", 'grader: {run: "echo 0"}')
    (result,) = Batch([BatchTrial(task, "true")], boxes.folder / "out", retries=1).run().results
    assert (result.status, result.score, result.attempts) == ("sandbox-failed", None, 2)
    assert "time limit" in result.problem


@pytest.mark.parametrize("name", ["fixture/a", "grader/a"])
def test_edit_during_a_batch_stops_it_until_it_is_undone(boxes, name):
    boxes.write("fixture/a", "1")
    boxes.write("grader/a", "1")
    task = boxes.task(
        "sandbox: {workspace: fixture}", 'grader: {run: "cat a /grader/a", source: grader}'
    )
    trials, out = [BatchTrial(task, "true")] * 2, boxes.folder / "out"
    summary = Batch(trials, out, jobs=1, on_result=lambda _: boxes.write(name, "2")).run()
    assert (summary.scores, "has changed" in summary.problem) == ([11], True)
    boxes.write(name, "1")
    assert Batch(trials, out).run().scores == [11, 11]


def test_files_that_cannot_be_examined_earn_no_retry(boxes, monkeypatch):
    async def refuse(_):
        raise SandboxError("They are too deep.")

    monkeypatch.setattr(agent, "collect_artifacts", refuse)
    (result,) = Batch([BatchTrial(boxes.task(), "false")], boxes.folder / "out").run().results
    assert (result.status, result.reason, result.attempts) == ("sandbox-failed", "spoiled", 1)


def test_batch_without_its_engine_does_not_start(boxes, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{boxes.folder}/none.sock")
    task = boxes.task("sandbox: {backend: docker, image: none}")
    with pytest.raises(BatchError, match=r"none\.sock"):
        Batch([BatchTrial(task, "true")], boxes.folder / "out").run()


def test_alarms_of_the_grader_count_and_no_line_can_hide_them(boxes):
    def fail(*_):
        raise BrokenPipeError

    task, out = boxes.task(TOKEN, 'grader: {run: "cat a; echo 1"}'), boxes.folder / "out"
    summary = Batch([BatchTrial(task, "echo $GITHUB_TOKEN > a", seed=1)], out, on_alarm=fail).run()
    (line,) = lines_of(out)
    assert (summary.alarms["critical"], line["leaks"], line["attempts"]) == (1, 1, 1)
    assert verify_batch(out, trusted_keys(None)).intact
    for edit in ({"alarms": {}}, {"leaks": 0}, {"seed": 2}, {"attempts": 2}, {"task": "other"}):
        (out / "results.jsonl").write_text(json.dumps(line | edit) + "\n")
        assert not verify_batch(out, trusted_keys(None)).intact, edit


def test_a_result_with_no_reward_keeps_the_graders_last_words(boxes):
    task, out = boxes.task('grader: {run: "echo why >&2; cat a"}'), boxes.folder / "out"
    Batch([BatchTrial(task, f"echo {a} > a") for a in "10x"], out, jobs=1).run()
    lines = lines_of(out)
    words = [(line.get("grader_output"), line.get("grader_stderr")) for line in lines]
    assert words == [(None, None), ("0\n", "why\n"), ("x\n", "why\n")]
    assert verify_batch(out, trusted_keys(None)).intact
    lines[1]["grader_stderr"] = "another reason"
    (out / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert not verify_batch(out, trusted_keys(None)).intact


def test_broken_trials_do_not_keep_the_others_from_running(boxes, monkeypatch):
    async def attempt(self, planned, folder, on_alarm):
        if "broken" not in planned.loaded.task.name:
            return await sound(self, planned, folder, on_alarm)
        folder.mkdir(parents=True)
        return "It is broken."

    def counts(names, out):
        trials = [BatchTrial(boxes.task(name=f"{name}.yaml"), "true") for name in names]
        return [*Batch(trials, boxes.folder / out, jobs=1, retries=1).run().counts.values()]

    sound = LocalRunner.attempt
    monkeypatch.setattr(LocalRunner, "attempt", attempt)
    monkeypatch.setattr("tightbox.batches.batch.MAX_FAILURES_IN_A_ROW", 2)
    assert counts(["broken"] * 5 + ["sound"], "one") == [1, 0, 2, 3]
    assert counts(["broken-a", "broken-b", "sound"], "several") == [0, 0, 2, 1]
    assert counts(["broken-a", "broken-b", "sound"], "several") == [1, 0, 2, 0]


def test_driver_takes_all_the_folders_that_artifacts_can_need(tmp_path):
    # Each folder costs at least two bytes of the summary's list, as in a/.
    assert export._ARTIFACT_LIST_BYTES // 2 < download.MAX_ENTRIES
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in ("stdout.txt", "stderr.txt"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    file.seek(0)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(EvidenceError, match="over 1 files"):
        patch.setattr(download, "MAX_ENTRIES", 1)
        download.unpack(file, tmp_path)
