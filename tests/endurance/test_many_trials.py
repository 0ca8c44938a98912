"""Many trials at once in one program: none is mixed up with another, and none leaves anything."""

import gc
import os
import time
import tracemalloc

import pytest

from tests.endurance import workload
from tests.lab.sizes import sized
from tightbox.sandboxes.baseline.trust_stores import public_bundle
from tightbox.system import syscalls

TRIALS = int(os.environ.get("TIGHTBOX_TRIALS") or sized(30, 5000))
AT_ONCE = sized(10, 50)
BATCHES = sized(3, 10 if TRIALS >= 2000 else 3)


@pytest.mark.timeout(sized(180, 1800))
def test_every_event_is_its_own_trials_and_all_returns_to_where_it_began(program, network):
    def run_batch():
        plans = [program.plan() for _ in range(max(TRIALS // BATCHES, AT_ONCE))]
        return program.run(plans, AT_ONCE, together=True)

    # One trial of each kind loads all the code and fills the caches on disk.
    reports = program.run([program.plan() for _ in range(3)])
    before = program.settled_census()
    # The allocators keep the room that one batch has needed. No later one may need more.
    began = time.monotonic()
    reports += run_batch()
    assert not program.excess_over(before)
    memory = program.memory()
    print({role: f"{size / 2**20:.1f} MiB" for role, size in memory.resident.items()})
    for _ in range(BATCHES - 1):
        reports += run_batch()
        assert not program.excess_over(before)
        now = program.memory()
        print(f"{len(reports)} trials, {time.monotonic() - began:.0f} s: {now.growth(memory)}")
    assert not now.excess_over(memory)

    for report in reports:
        workload.check_whole(report["number"], program.folder_of(report["number"]), report)
        assert program.verifies(report["number"])
    assert len({report["id"] for report in reports}) == len(network.allowed_saw) == len(reports)
    workload.check_nothing_got_out(network, program.folder_of)


def test_each_measure_finds_a_planted_leak(program, network):
    program.run([program.plan()])
    before, memory = program.settled_census(), program.memory()
    for kind in ("fds", "threads", "memory", "blocks", "processes"):
        program.order(plant=kind)
        program.wait_for("done")
    (program.state / "tightbox/stray").touch()
    for home in program.homes:
        os.mkdir(f"{home}/stray")
    syscalls.mount("tmpfs", point := str(program.caller.folder / "tmp"), "tmpfs", 0)
    try:
        found = program.census().excess_over(before) | program.memory().excess_over(memory)
    finally:
        syscalls.detach_mount(point)
        for pid in program.processes().keys() - program.roles().values():
            program.kill(pid)
    expected = {"fds", "threads", "memory", "blocks", "processes", "disk", "mounts"}
    assert found.keys() == expected | ({"cgroups"} if program.homes else set())


def test_an_event_of_another_trial_is_noticed(program, network):
    program.run([program.plan(number=4, script=workload.script(4).replace("t4.evil", "t5.evil"))])
    with pytest.raises(AssertionError, match=r"t5\.evil"):
        workload.check_whole(4, program.folder_of(4))


def test_a_closed_sandbox_that_is_kept_holds_no_trust_store(boxes):
    def closed():
        with boxes.new() as box:
            return box

    closed()
    tracemalloc.start()
    try:
        kept = closed()
        gc.collect()
        largest = max(trace.size for trace in tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert kept.summary["complete"]
    assert largest < len(public_bundle()) // 2
