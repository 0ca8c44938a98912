"""The caller under test: a program that uses the API, on orders from its standard input.

Orders and reports are lines of JSON. Any error that the API does not document ends the program.
"""

import asyncio
import functools
import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tightbox import AsyncSandbox, EvidenceError, SandboxError, load_task


@functools.cache
def _task_at(path):
    return load_task(Path(path))


def say(**report):
    print(json.dumps(report), flush=True)


async def run_trial(plan, company=None):
    number, alarms = plan["number"], []
    report = dict.fromkeys(("id", "stdout", "error", "problem", "score"))
    box = AsyncSandbox(
        _task_at(plan["task"]),
        out=plan["out"],
        labels={"number": number},
        on_alarm=alarms.append,
    )
    try:
        async with box:
            report["id"] = box.id
            if company:
                await company.wait()
            report["stdout"] = await _work(box, plan)
    except (SandboxError, EvidenceError) as error:
        report["error"] = f"{type(error).__name__}: {error}"
    with suppress(SandboxError):
        summary = box.summary
        report["score"] = summary["score"]
        report["problem"] = summary["problem"] or (summary["grader"] or {}).get("problem")
    say(event="ended", number=number, alarms=alarms, **report)


async def _work(box, plan):
    if plan.get("revert"):
        await box.revert()
    program = f"./run-{plan['number']}"
    await box.write_file(program, plan["script"], mode=0o755)
    job = await box.spawn([program])
    if plan.get("announce"):
        await anext(job.output())
        if plan.get("pause"):
            await box.pause()
        say(event="running", number=plan["number"])
    return (await job.wait()).stdout


async def run_trials(plans, at_once, together=False):
    """With `together`, none of the first `at_once` acts until all of those are open."""
    waiting, company = iter(plans), asyncio.Barrier(at_once) if together else None

    async def lane():
        for turn, plan in enumerate(waiting):
            await run_trial(plan, None if turn else company)

    await asyncio.gather(*(lane() for _ in range(at_once)))


def plant(kind, held):
    """A leak, for a measure to find."""
    match kind:
        case "fds":
            os.open(os.devnull, os.O_RDONLY)
        case "threads":
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        case "memory":
            held.append(b"x" * 2**26)
        case "blocks":
            held.append([object() for _ in range(5000)])
        case "processes":
            # An orphan, which is no longer among this program's descendants.
            os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", "sleep 60 &"], {}), 0)


def main():
    held = []
    for order in map(json.loads, sys.stdin):
        if "plant" in order:
            plant(order["plant"], held)
        else:
            asyncio.run(run_trials(**order))
        order.clear()
        say(event="done")


if __name__ == "__main__":
    main()
