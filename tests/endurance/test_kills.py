"""SIGKILL at random moments, while some trials start, some work and some are sealed."""

import os

import pytest

from tests.endurance import census
from tests.endurance.program import BROKER, CALLER, FORK_SERVER, PARSER
from tests.lab.sizes import sized

KILLS = int(os.environ.get("TIGHTBOX_KILLS") or sized(2, 12))


@pytest.mark.timeout(sized(180, 600))
@pytest.mark.parametrize("victim", [BROKER, PARSER, FORK_SERVER])
def test_a_killed_child_voids_what_it_harms_and_is_replaced(
    anyones_program, network, chance, victim
):
    program = anyones_program
    program.run([program.plan() for _ in range(3)], at_once=3)
    before = program.settled_census()
    for turn in range(KILLS):
        pid = program.roles()[victim]
        doomed = program.begin_round(chance, pause=turn % 2)
        program.kill(pid)
        program.wait_for("done")
        assert program.reports[doomed]["error"]
        assert not program.verifies(doomed)
        (after,) = program.run([program.plan()])
        assert program.verifies(after["number"]), after
        assert not program.excess_over(before)
    program.check_evidence(network)


@pytest.mark.timeout(sized(180, 600))
def test_a_killed_caller_takes_everything_with_it(anyones_program, network, chance):
    program = anyones_program
    program.run([program.plan() for _ in range(3)], at_once=3)
    before = program.settled_census()
    for turn in range(KILLS):
        doomed = program.begin_round(chance, pause=turn % 2)
        program.kill(program.roles()[CALLER])
        assert not program.stop()
        assert not census.cgroups_in(program.homes)
        assert not program.verifies(doomed)
        program.start()
    program.age_cards()
    program.run([program.plan()])
    assert not program.excess_over(before)
    program.check_evidence(network)
