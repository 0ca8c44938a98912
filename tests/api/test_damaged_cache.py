"""A trial never starts on a damaged part of its baseline."""

import pytest

from tests.lab.boxes import changes, output

TASK = "sandbox: {workspace: ./fixture}\nsetup: echo made > /opt/made"
READ = "cat given other /opt/made saved /etc/protocols > /dev/null && echo whole"
LOST = {
    "fixture": "files/given",
    "setup": "files/opt/made",
    "snapshot": "files/workspace/saved",
}


@pytest.mark.parametrize("part", LOST)
def test_a_damaged_part_is_built_again_while_a_trial_stands_on_it(boxes, part):
    for name in ("given", "other"):
        boxes.write(f"fixture/{name}", f"{name} {part}")
    with boxes.new(TASK) as box:
        box.write_file("saved", "saved")
        saved = box.snapshot()
    with boxes.new(TASK, snapshot=saved) as running:
        (running._trial.baseline.entries[part].path / LOST[part]).unlink()
        with boxes.new(TASK, snapshot=saved) as later:
            assert output(later, READ) == "whole\n"
        assert output(running, "cat other") == f"other {part}"
        assert changes(running) == {"/workspace/saved": "added"}
    assert running.summary["complete"]
    assert later.summary["baseline_digest"] == box.summary["baseline_digest"]
