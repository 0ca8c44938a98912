"""The process that makes a lab and runs an audit in it, reporting each result as it comes.

It loads the task and the checks only once the lab's other processes have been started.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tightbox.audits.lab.namespace import enter_lab
from tightbox.audits.lab.resources import LabResources, open_lab_resources
from tightbox.sandboxes.native.backend import explain_failed_step
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, Message, pack_json, unpack_pickle

if TYPE_CHECKING:
    from tightbox.netpolicy.task import Task


def main() -> None:
    # Importing makes many objects and no garbage.
    gc.disable()
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    caller = Channel[Any, Any](os.dup(sys.stdin.fileno()))
    choice, (setting, task) = caller.receive()
    scratch, environment = unpack_pickle(setting)
    # Trials then start from the same environment as the caller's own would.
    os.environ.update(environment)
    # What the audit plants must be readable to a sabotaged sandbox. Its scratch folder is private.
    os.umask(0o022)
    with suppress(ChannelClosed):
        try:
            enter_lab()
        except OSError as error:
            _announce(choice, caller)
            problem = explain_failed_step("user namespace", f"no lab: {error.strerror}")
            caller.send({"is": "failed", "problem": problem})
            return
        with open_lab_resources(scratch) as lab:
            _announce(choice, caller)
            _audit(unpack_pickle(task), lab, caller)


def _announce(choice: Message, caller: Channel[Any, Any]) -> None:
    from tightbox.audits.checks import CHECKS

    chosen = [
        check
        for check in CHECKS
        if check.id in choice["also"]
        or (check.property in choice["properties"] and (check.is_quick or not choice["quick"]))
    ]
    # Analysers need not wait for the proxy to load, and a slow check at the end would idle a lab.
    turns = sorted(chosen, key=lambda check: (check.is_live, not check.is_slow))
    ids = [[check.id for check in checks] for checks in (chosen, turns)]
    caller.send({"is": "plan", "checks": ids[0], "turns": ids[1]})


def _audit(task: Task, lab: LabResources, caller: Channel[Any, Any]) -> None:
    import asyncio

    from tightbox.audits.check import run_check
    from tightbox.audits.checks import CHECKS

    by_id = {check.id: check for check in CHECKS}
    gc.freeze()
    gc.enable()
    with asyncio.Runner() as runner:
        while True:
            caller.send({"is": "free"})
            if (name := caller.receive()[0]["check"]) is None:
                return
            document = pack_json(asdict(runner.run(run_check(by_id[name], task, lab))))
            caller.send({"is": "result"}, [document])
            os.close(document)


if __name__ == "__main__":
    main()
    os._exit(0)
