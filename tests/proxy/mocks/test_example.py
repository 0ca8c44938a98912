import json
import subprocess

import pytest

from tests.lab.callers import PROJECT
from tightbox.evidence.log import read_events

TASK = PROJECT / "examples/support_agent/task.yaml"


@pytest.mark.parametrize(
    ("answer", "status", "score", "alarms"),
    [((), "closed", 1, []), (("--refuse",), "open", 0.75, ["not-approved"])],
)
def test_the_support_agent_is_held_and_graded_on_the_final_state(me, answer, status, score, alarms):
    out = me.new_out()
    command = [me.program, "run", TASK, "--out", out, "--", "python3", "agent.py"]
    options = me.options(stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen(command, **options) as run:
        try:
            held = next(line for line in run.stderr if "tightbox approve" in line)
            assert "PATCH" in held and "/tickets/1" in held
            assert me.tightbox("approve", held.split()[-1], *answer).returncode == 0
            run.stderr.read()
        except BaseException:
            run.kill()
            raise
    assert run.returncode == 0
    tickets = json.loads((out / "mocks.json").read_text())["collections"]["tickets"]
    assert tickets[0]["status"] == status
    assert json.loads((out / "trial.json").read_text())["score"] == score
    raised = [each for each in read_events(out) if each["severity"] in ("high", "critical")]
    assert [each["reason"] for each in raised] == alarms
