"""A sandbox that cannot be built says why, and leaves no process waiting."""

import asyncio
import os

import pytest

from tests.lab.callers import eventually, live_processes
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.native.backend import NativeSandbox
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Trial
from tightbox.system.ipc import Channel


def test_a_sandbox_whose_network_was_never_made_is_refused():
    ours, theirs = Channel.pair()
    (builder := Channel(theirs)).send({"type": "ready"})
    with pytest.raises(SandboxError, match="network died"):
        asyncio.run(NativeSandbox.when_ready(ours, pytest.fail, pytest.fail))
    builder.close()


def test_a_builder_that_gets_no_spec_ends(trials):
    others = set(live_processes())

    def builders():
        return [pid for pid, (parent, _) in live_processes().items() if parent == server]

    class Unprepared(Trial):
        async def _prepare(self):
            assert eventually(builders)
            raise SandboxError("no baseline")

    with Supervisor() as supervisor:
        (server,) = [
            pid
            for pid, (parent, _) in live_processes().items()
            if parent == os.getpid() and pid not in {*others, supervisor.broker_pid}
        ]
        # The server runs ldconfig as it starts. Once it answers, it has no children but builders.
        (first := supervisor.fork()).send({"type": "build", "handles": []})
        assert first.receive()[0]["type"] == "failed"
        first.close()
        assert eventually(lambda: not builders())
        # It is kept, so that no collection closes the builder's channel in its place.
        trial = Unprepared(trials.load(""), supervisor)
        with pytest.raises(SandboxError, match="no baseline"):
            asyncio.run(trial.__aenter__())
        assert eventually(lambda: not builders())
