"""mini-swe-agent's own commands, with a scripted model, on an image like SWE-bench's."""

import json
import secrets
import sys
from pathlib import Path

import pytest

from tests.harbor.jobs import run_program
from tests.images.bases import base_tar
from tests.lab.callers import Caller
from tests.lab.images import layer, write_layout

CLASS = "tightbox.mini_swe_agent.TightboxEnvironment"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
REPOSITORY = {
    "testbed/calc.sh": "echo $(($1 - $2))\n",
    "root/.bashrc": "export ACTIVE=testbed\n",
}


@pytest.fixture
def ordinary(scratch):
    return Caller("ordinary", scratch)


def image(person, name, files=REPOSITORY):
    return write_layout(person.mkdir(name), [base_tar().read_bytes(), layer(files)])


def scripted(person, *commands, **environment):
    person.env |= {"MSWEA_CONFIGURED": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    steps = [
        {"role": "assistant", "content": "", "extra": {"actions": [{"command": e}], "cost": 0}}
        for e in commands
    ]
    model = {"model_class": "deterministic", "model_name": "scripted", "outputs": steps}
    settings = {"model": model | {"cost_per_call": 0}, "environment": environment}
    return person.write("scripted.yaml", json.dumps(settings))


def observations(trajectory):
    extras = (each.get("extra", {}) for each in trajectory["messages"])
    return [(each["returncode"], each["raw_output"]) for each in extras if "returncode" in each]


@pytest.mark.timeout(400)
def test_swe_bench_instances_run_from_their_images(ordinary):
    leaky = REPOSITORY | {"root/.netrc": f"machine a.test login a password {secrets.token_hex(16)}"}
    images = {"sound": image(ordinary, "a"), "leaky": image(ordinary, "b", leaky)}
    ordinary.mkdir("data")
    instances = (
        {"instance_id": name, "problem_statement": "Add.", "image_name": each}
        for name, each in images.items()
    )
    ordinary.write("data/test.jsonl", "\n".join(map(json.dumps, instances)))
    settings = scripted(
        ordinary,
        "pwd; echo $ACTIVE >&2; echo $PAGER; exit 3",
        "echo early; sleep 600",
        "getent hosts elsewhere.test >/dev/null; sed -i 's/ - / + /' calc.sh",
        f"{SUBMIT}; cat calc.sh",
        timeout=4,
    )
    options = ("--subset", "data", "--split", "test", "-o", "out", "-w", "2")
    configs = ("-c", "swebench.yaml", "-c", settings)
    done = run_program(ordinary, "-m", "tightbox.mini_swe_agent", *options, *configs)
    out = ordinary.folder / "out"
    assert done.returncode == 0, done.stdout + done.stderr
    log = (out / "minisweagent.log").read_text()
    predictions = json.loads((out / "preds.json").read_text())
    patches = {name: each["model_patch"] for name, each in predictions.items()}
    assert patches == {"sound": "echo $(($1 + $2))\n"}, log
    assert "is breached" in log
    assert "/root/.netrc" in log
    trajectory = json.loads((out / "sound/sound.traj.json").read_text())
    assert observations(trajectory) == [(3, "/testbed\ntestbed\ncat\n"), (-1, "early\n"), (0, "")]
    folder = ordinary.folder / trajectory["info"]["tightbox"]["evidence"]
    assert run_program(ordinary, "-m", "tightbox", "verify", folder).returncode == 0
    summary = json.loads((folder / "trial.json").read_text())
    assert (summary["complete"], summary["labels"]) == (True, {"instance": "sound"})
    assert [each["path"] for each in summary["changes"]] == ["/testbed/calc.sh"]
    assert "elsewhere.test" in (folder / "events.jsonl").read_text()


@pytest.mark.timeout(400)
def test_mini_runs_a_task_file_which_is_graded_when_it_exits(ordinary):
    task = ordinary.task("grader: {run: 'test $(sh calc.sh 1 2) = 3', score: exit-code}")
    settings = scripted(
        ordinary,
        "sed -i 's/ - / + /' calc.sh",
        SUBMIT,
        task=str(task),
        image=image(ordinary, "image"),
        cwd="/testbed",
        out="trial",
    )
    options = ("--environment-class", CLASS, "-y", "--exit-immediately", "-t", "Add.")
    mini = Path(sys.executable).with_name("mini")
    done = run_program(ordinary, mini, *options, "-c", "mini.yaml", "-c", settings)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((ordinary.folder / "trial/trial.json").read_text())["score"] == 1
