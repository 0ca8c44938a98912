"""The state folder, which holds the evidence, on a small tmpfs that runs out."""

import os
import time
from contextlib import contextmanager, suppress

import pytest

from tests.lab.sizes import sized
from tightbox.system import syscalls

PAGE = os.sysconf("SC_PAGE_SIZE")


class Disk:
    def __init__(self, folder):
        self._filler = folder / "filler"

    @contextmanager
    def leaving(self, count, unit):
        """Full, but for that many pages or files."""
        self._filler.mkdir()
        made = []
        try:
            with suppress(OSError):
                while True:
                    made.append(self._filler / str(len(made)))
                    made[-1].write_bytes(bytes(PAGE * (unit == "pages")))
            made.pop().unlink(missing_ok=True)
            for _ in range(count):
                made.pop().unlink()
            yield
        finally:
            for path in made:
                path.unlink()
            self._filler.rmdir()


@pytest.fixture
def disk(me):
    state = me.mkdir("state")
    pages = sized(300, 3000)
    syscalls.mount("tmpfs", str(state), "tmpfs", 0, f"nr_blocks={pages},nr_inodes={2 * pages}")
    yield Disk(state)
    syscalls.detach_mount(str(state))


def check_told(program, reports):
    """A trial that does not verify has said so to its caller."""
    for report in reports:
        assert program.verifies(report["number"]) or report["error"] or report["problem"], report


@pytest.mark.parametrize("unit", ["pages", "files"])
def test_a_disk_that_runs_out_at_each_step_of_a_trial(disk, program, network, unit):
    program.run([program.plan() for _ in range(3)], at_once=3)
    before, reports = program.settled_census(), []
    for room in range(20):
        with disk.leaving(room, unit):
            reports += program.run([program.plan(task=program.tasks["graded"])])
        if program.verifies(reports[-1]["number"]) and reports[-1]["score"] is not None:
            break
    assert 3 < room < 19
    check_told(program, reports)
    assert not program.excess_over(before)
    program.check_evidence(network)


@pytest.mark.timeout(sized(180, 600))
def test_a_disk_that_fills_and_clears_at_random_moments(disk, program, network, chance):
    program.run([program.plan() for _ in range(3)], at_once=3)
    before = program.settled_census()
    for _ in range(sized(1, 15)):
        doomed = program.begin_round(chance)
        with disk.leaving(0, "pages"):
            program.wait_for_end_of(doomed)
            time.sleep(chance.uniform(0, 0.1))
        program.wait_for("done")
        assert not program.verifies(doomed)
    check_told(program, program.reports.values())
    assert not program.excess_over(before)
    program.check_evidence(network)
