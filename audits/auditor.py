"""The process that makes one lab, and runs there the checks that `dispatch` gives it.

It must have one thread until it has entered the lab. Users' AppArmor launchers name this module.
"""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict

from tightbox.audits.check import run_check, why_it_cannot_start
from tightbox.audits.checks import CHECKS
from tightbox.audits.dispatch import START, AuditorEvent, AuditorRequest
from tightbox.audits.lab.namespace import enter_lab
from tightbox.audits.lab.resources import LabResources, open_lab_resources
from tightbox.audits.records import Planned
from tightbox.audits.verdict import Control, Outcome, Result
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.native.backend import explain_failed_step
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, pack_json, unpack_pickle


def _serve(caller: Channel[AuditorEvent, AuditorRequest]) -> None:
    _, (surroundings,) = caller.receive()
    scratch, environment = unpack_pickle(surroundings)
    # Trials then start from the same environment as the caller's own would.
    os.environ.update(environment)
    # What the audit plants must be readable to a sabotaged sandbox. Its scratch folder is private.
    os.umask(0o022)
    plan = [Planned(check.id, check.is_quick, check.is_slow) for check in CHECKS]
    caller.send({"type": "plan", "checks": plan})
    try:
        enter_lab()
    except OSError as error:
        problem = explain_failed_step("user namespace", f"no lab: {error.strerror}")
        caller.send({"type": "failed", "problem": problem})
        return
    by_id = {check.id: check for check in CHECKS}
    with open_lab_resources(scratch) as lab, asyncio.Runner() as runner:
        caller.send({"type": "ready"})
        while True:
            request, (job, *fds) = caller.receive()
            assert request["type"] == "run"
            name, task = request["check"], unpack_pickle(job)
            for file, fd in zip(lent := task.policy.lent_files, fds, strict=True):
                file.borrow(fd)
            work = _start(task, lab) if name == START else run_check(by_id[name], task, lab)
            result = pack_json(asdict(runner.run(work)))
            for file in lent:
                file.give_back()
            caller.send({"type": "result"}, [result])
            os.close(result)


async def _start(task: Task, lab: LabResources) -> Result:
    problem = await why_it_cannot_start(task, lab)
    return Result(
        START, Outcome.INCONCLUSIVE if problem else Outcome.HELD, Control.NOT_RUN, problem or ""
    )


if __name__ == "__main__":
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(ChannelClosed):
        _serve(Channel(os.dup(sys.stdin.fileno())))
    os._exit(0)
