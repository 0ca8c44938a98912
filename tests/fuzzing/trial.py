"""A trial's real policy, scanner and log, with no socket, for the targets inside the proxy."""

import asyncio
import os
from pathlib import Path

from tests.proxy.gate.conftest import OfflineTrial

# Each half stands for that of the trial's own canary, so that inputs are the same on every run.
CANARY = b"FirstHalfOfTheCanary", b"LatterHalfOfItIsHere"
_NETWORK = "network: {allow: [{host: a.test, addresses: [10.0.0.0/8]}]}"
# A new trial is slow to make, and an old one's log fills up.
_INPUTS_FOR_EACH = 2000


class Trials:
    def __init__(self):
        self._runner = asyncio.Runner()
        self._trial, self._log, self._inputs = None, None, 0

    def run(self, check, data):
        """Awaits `check(trial, data)`, with the canary put into the data."""
        self._runner.run(self._run(check, data))

    async def _run(self, check, data):
        if self._inputs % _INPUTS_FOR_EACH == 0:
            if self._trial:
                self._trial.context.close()
                os.close(self._log)
            self._log = os.open("events.jsonl", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            self._trial = OfflineTrial(Path.cwd(), self._log, _NETWORK)
        self._inputs += 1
        canary = self._trial.canary
        assert len(canary) == len(b"".join(CANARY))
        for stand_in, half in zip(CANARY, (canary[:20], canary[20:]), strict=True):
            data = data.replace(stand_in, half)
        await check(self._trial, data)
