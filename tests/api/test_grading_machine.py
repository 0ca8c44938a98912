"""A grader that sees the machine, on the native backend."""

import json

import pytest

from tests.lab import machine
from tests.lab.boxes import AS_ROOT, output
from tests.lab.images import write_layout


def check_work(person, system):
    person.mkdir("grader")
    person.write("grader/expected", "right\n")
    if system == "image":
        write_layout(person.folder / "image", WorkingDir="/app")
    sandbox = {"image": "sandbox: {image: 'oci:image'}\n", "borrowed": ""}[system]
    outcome = person.run(sandbox + machine.TASK, "sh", "-c", machine.WORK)
    assert outcome.status == 0, outcome.stderr
    machine.check_grade(json.loads((outcome.folder / "trial.json").read_text())["grader"])


@pytest.mark.parametrize("system", ["borrowed", "image"])
def test_it_has_all_the_agents_files_and_its_own_stay_safe(caller, system):
    check_work(caller, system)


if AS_ROOT:

    def test_with_subordinate_ids(subordinate):
        check_work(subordinate, "image")


def test_a_snapshots_changes_count_and_so_does_a_copied_credential(boxes):
    machine.check_snapshot_and_leak(boxes)


def test_the_agents_files_take_none_of_its_disk_and_none_is_too_deep_to_be_judged(boxes):
    run = "wc -c < /opt/big; find /opt/deep -name answer; echo 1"
    with boxes.new(machine.grading(run, limits={"disk": "4MiB"})) as box:
        output(box, "mkdir -p /opt/deep; head -c 20M /dev/zero > /opt/big")
        output(box, f"cd /opt/deep; mkdir -p {'d/' * 300}; ln -s /grader {'d/' * 300}answer")
        grade = box.grade()
    assert grade.output.split() == [str(20 * 2**20), "1"]
    assert [each["reason"] for each in grade.cut_links] == ["unchecked"]
