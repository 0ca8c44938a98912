"""The states that a trial passes through, however it ends."""

import asyncio

import pytest

from tightbox.evidence.errors import EvidenceError
from tightbox.sandboxes.errors import SandboxError, SetupError
from tightbox.sandboxes.trial import lifecycle
from tightbox.sandboxes.trial.agent import Trial
from tightbox.sandboxes.trial.lifecycle import State


class Watched(Trial):
    def __setattr__(self, name, value):
        if name == "state":
            vars(self).setdefault("states", []).append(value)
        super().__setattr__(name, value)


def run(trial):
    async def enter_and_stop():
        async with trial:
            trial.stop("closed")
            assert trial.state is State.RUNNING

    asyncio.run(enter_and_stop())


def test_a_trial_ends_sealed(trials):
    run(trial := Watched(trials.load(), trials.supervisor))
    assert trial.states == [State.NEW, State.STARTING, State.RUNNING, State.CLOSING, State.SEALED]
    assert trial.summary["complete"]


def test_one_that_fails_while_starting_is_sealed_and_never_runs(trials):
    task = trials.load('sandbox: {services: [{run: "exit 3", ready: "false"}]}')
    with pytest.raises(SetupError, match="status 3"):
        run(trial := Watched(task, trials.supervisor))
    assert trial.states == [State.NEW, State.STARTING, State.CLOSING, State.SEALED]
    assert not trial.summary["complete"]


def test_one_that_is_refused_before_it_has_a_log_is_unsealed(trials):
    task = trials.load("sandbox: {mounts: [{source: ., target: /shown}]}")
    with pytest.raises(SandboxError, match="would show"):
        run(trial := Watched(task, trials.supervisor, trials.folder / "evidence"))
    assert trial.states == [State.NEW, State.STARTING, State.UNSEALED]
    assert not trial.folder.exists()


def test_one_whose_seal_fails_is_unsealed(trials, monkeypatch):
    def refuse(*_):
        raise EvidenceError("The disk is full.")

    monkeypatch.setattr(lifecycle, "seal", refuse)
    with pytest.raises(EvidenceError, match="full"):
        run(trial := Watched(trials.load(), trials.supervisor))
    assert trial.states[-3:] == [State.RUNNING, State.CLOSING, State.UNSEALED]
