"""The process that makes one lab, and runs there the checks that `dispatch` gives it.

It must have one thread until it has entered the lab. Users' AppArmor launchers name this module.
"""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict

from tightbox.audits.check import run_check
from tightbox.audits.checks import CHECKS
from tightbox.audits.dispatch import AuditorEvent, AuditorRequest, Planned, Start
from tightbox.audits.lab.namespace import enter_lab
from tightbox.audits.lab.resources import open_lab_resources
from tightbox.sandboxes.native.backend import explain_failed_step
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, pack_json, unpack_pickle


def _serve(caller: Channel[AuditorEvent, AuditorRequest]) -> None:
    start, (job,) = caller.receive()
    assert start["type"] == "start"
    scratch, environment, task = unpack_pickle(job)
    # Trials then start from the same environment as the caller's own would.
    os.environ.update(environment)
    # What the audit plants must be readable to a sabotaged sandbox. Its scratch folder is private.
    os.umask(0o022)
    caller.send(_plan(start))
    try:
        enter_lab()
    except OSError as error:
        problem = explain_failed_step("user namespace", f"no lab: {error.strerror}")
        caller.send({"type": "failed", "problem": problem})
        return
    by_id = {check.id: check for check in CHECKS}
    with open_lab_resources(scratch) as lab, asyncio.Runner() as runner:
        while True:
            caller.send({"type": "idle"})
            request, _ = caller.receive()
            if request["type"] != "run" or request["check"] is None:
                return
            result = pack_json(asdict(runner.run(run_check(by_id[request["check"]], task, lab))))
            caller.send({"type": "result"}, [result])
            os.close(result)


def _plan(start: Start) -> Planned:
    chosen = [
        check
        for check in CHECKS
        if check.property in start["properties"] and (check.is_quick or not start["quick"])
    ]
    # A slow check at the end would idle a lab.
    queued = sorted(chosen, key=lambda check: not check.is_slow)
    report_order, run_order = ([check.id for check in checks] for checks in (chosen, queued))
    return {"type": "plan", "report_order": report_order, "run_order": run_order}


if __name__ == "__main__":
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(ChannelClosed):
        _serve(Channel(os.dup(sys.stdin.fileno())))
    os._exit(0)
