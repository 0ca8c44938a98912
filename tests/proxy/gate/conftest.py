"""A trial's real policy, scanner, budgets and log, with a server that only takes notes."""

import asyncio
import os
from unittest.mock import MagicMock

import pytest

from tests.lab.parsers import DirectLog
from tests.lab.trials import task_text
from tightbox.evidence.log import START, LogWriter, read_events
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.proxy.broker.dialler import UpstreamError
from tightbox.proxy.config import ProxyConfig, Route
from tightbox.proxy.context import TrialContext
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.exchange import Exchange
from tightbox.proxy.http_types import RequestHead
from tightbox.proxy.scheduler import Scheduler, TimeSlice

CREDENTIALS = """
credentials:
  - {name: canary, kind: github, env: GITHUB_TOKEN}
  - {name: key, kind: openai, env: KEY, use_at: [a.test], real_from_env: REAL_KEY}
"""


class NotedUpstream:
    """Opens no socket. Its name stands for an address that the rule must open."""

    is_delegated, address, proxy_headers = False, "10.0.0.7", ()
    socket = object()

    def __init__(self, context, calls):
        self._context, self._calls = context, calls
        self.is_resolved, self.problem, self.caveats = False, None, {}

    async def resolve(self):
        self._calls.append("resolve")
        if self.problem:
            raise UpstreamError(self.problem)
        self.is_resolved = True

    def guard(self, decision):
        self._calls.append("guard")
        return self.recheck(decision)

    def recheck(self, decision):
        return self._context.policy.judge_address(decision, self.address)

    async def dial(self, hand_over, tls_protocols, *, tunnel):
        self._calls.append("dial")
        await hand_over(self.socket, None)


class OfflineTrial:
    def __init__(self, folder, log_fd, network):
        self._folder = folder
        self.calls = []
        task = self._load(network)
        credentials = tuple(map(mint, task.credentials))
        self.canary, self.key = (each.value.encode() for each in credentials)
        real = mint(task.credentials[1]).value + "longer"
        self.real_key = real.encode()
        config = ProxyConfig("trial", START, task.policy, credentials, {"key": real}, b"", Route())
        log, time_slice = DirectLog(LogWriter(log_fd, "trial")), TimeSlice(Scheduler())
        self.context = TrialContext(config, log, MagicMock(), time_slice)
        self.context.broker.written = self._written
        self.connection = ClientConnection(self.context, "a.test", 443, set())
        self.connection.tls, self.connection.task = True, None
        self.upstream = self.connection.upstream = NotedUpstream(self.context, self.calls)

    def request(self, method="GET", target="/", *headers):
        headers = ((b"Host", b"a.test"), *headers)
        return Exchange(self.connection, RequestHead(method, target, b"", headers, method != "GET"))

    def change_policy(self, network):
        self.context.policy = self._load(network).policy
        return self.connection.follow_new_policy()

    def events(self, type):
        return [each for each in read_events(self._folder) if each["type"] == type]

    def _load(self, network):
        (file := self._folder / "task.yaml").write_text(task_text(CREDENTIALS, network))
        return load_task(file)

    async def _written(self):
        self.calls.append("written")
        await asyncio.sleep(0)


@pytest.fixture
def offline(tmp_path):
    """Runs `await test(trial)` for a task's network."""

    def run(network, test):
        async def main():
            trial = OfflineTrial(tmp_path, log_fd, network)
            try:
                return await test(trial)
            finally:
                trial.context.close()

        log_fd = os.open(tmp_path / "events.jsonl", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        try:
            return asyncio.run(main())
        finally:
            os.close(log_fd)

    return run
