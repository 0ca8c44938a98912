"""A fault in the proxy closes the network and voids the trial."""

import os
from dataclasses import replace

import pytest

from tests.lab.callers import PROJECT
from tests.lab.trials import ALLOWING
from tightbox.evidence.verify import verify_trial
from tightbox.netpolicy.policy import Policy
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Trial

SCRIPT = ["sh", "-c", "curl -sS https://allowed.test/a; curl -sS https://allowed.test/b; sleep 9"]


class FaultyPolicy(Policy):
    def __init__(self, policy, faulty_step):
        super().__init__(policy.allow)
        setattr(self, faulty_step, None)


@pytest.mark.parametrize("step", ["judge_name", "judge_connection", "judge", "judge_address"])
def test_an_error_in_any_step_lets_nothing_through(trials, network, monkeypatch, step):
    class Faulty(Trial):
        def _proxy_config(self):
            return replace(super()._proxy_config(), policy=FaultyPolicy(self.task.policy, step))

    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    with Supervisor() as trials.supervisor:
        outcome = trials.run(ALLOWING, SCRIPT, make_trial=Faulty)
        assert network.https.connections == 0
        assert "The proxy failed: TypeError" in outcome.trial.summary["problem"]
        assert outcome.events(type="lifecycle", state="invalid", severity="critical")
        assert not verify_trial(outcome.folder).intact
        # The worker goes on serving other trials.
        assert trials.shell(ALLOWING, "curl -sSf https://allowed.test/").status == 0


def test_a_request_that_cannot_be_logged_is_not_sent(trials, network):
    class OnAFullDisk(Trial):
        def _start_proxy(self, listeners):
            real, self._log_fd = self._log_fd, os.open("/dev/full", os.O_RDWR)
            super()._start_proxy(listeners)
            os.close(self._log_fd)
            self._log_fd = real

        async def start(self, argv):
            # With no event for the command, the request is the first thing to be logged.
            proxy, self._proxy = self._proxy, None
            process = await super().start(argv)
            self._proxy = proxy
            return process

    address = network.https.server_address[0]
    task = ALLOWING.replace("allowed.test", address)
    argv = ["sh", "-c", f"curl -sS https://{address}/; sleep 1"]
    outcome = trials.run(task, argv, make_trial=OnAFullDisk)
    assert network.https.connections == 0
    assert "No space left" in outcome.trial.summary["problem"]
    trials.run(task, argv)
    assert network.https.connections == 1
