"""`harbor run` scores ten tasks on Debian for an ordinary user with no engine."""

import json

import pytest

from tests.harbor.jobs import harbor_run, run_program, run_trial
from tests.harbor.tasks import TEN, HarborTask
from tests.images.bases import base_image, serve_packages
from tests.lab.callers import Caller
from tests.lab.images import write_layout
from tests.lab.registry import running_registry, write_login

# Subordinate ids change only what these do.
WITH_USERS = ("an-agent-who-is-not-root", "stages-and-a-user")


@pytest.fixture(params=["sole", "subordinate"])
def job(request, scratch):
    """Who runs it, and its tasks."""
    if request.param == "subordinate":
        return request.getfixturevalue("subordinate"), {name: TEN[name] for name in WITH_USERS}
    return Caller("ordinary", scratch), TEN


@pytest.mark.timeout(600)
def test_the_oracle_scores_one_and_the_idle_agent_nothing(job, network, tmp_path):
    person, tasks = job
    serve_packages(network)
    person.env["SSL_CERT_FILE"] = str(person.write("ca.pem", network.authority.certificate_pem))
    agents = person.write("job.json", json.dumps({"agents": [{"name": "oracle"}, {"name": "nop"}]}))
    with running_registry(tmp_path / "registry", network) as registry:
        prebuilt = registry.push(write_layout(tmp_path / "small"), "small:1")
        login = write_login(person.folder / "docker", registry.name, registry.password)
        person.env["DOCKER_CONFIG"] = str(login)
        for name, task in tasks.items():
            task.write(
                person.folder / "tasks" / name, PYTHON=base_image("python"), REGISTRY=prebuilt
            )
        options = ("--ek", "network=open", "--n-concurrent", 8)
        done, trials = harbor_run(person, "tasks", "--config", agents, *options)
    assert len(trials) == 2 * len(tasks), done.stdout + done.stderr
    wrong = [
        each
        for each in trials
        if each.error or each.reward != (each.stored["agent_info"]["name"] == "oracle")
    ]
    assert not wrong, "\n".join(map(repr, wrong))
    folders = [folder for each in trials for folder in each.folder.glob("tightbox*")]
    assert len(folders) == len(trials) + 2 * ("a-separate-verifier" in tasks)
    assert all(json.loads((each / "trial.json").read_text())["complete"] for each in folders)
    checked = run_program(person, "-m", "tightbox", "verify", folders[0])
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_an_agent_may_use_the_sudo_that_its_image_grants(network, tmp_path):
    serve_packages(network)
    dockerfile = f"""
    FROM {base_image()}
    RUN apt-get update && apt-get install -y sudo && useradd -m dev \\
        && echo 'dev ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers.d/dev
    USER dev
    """
    task = HarborTask(dockerfile, "sudo touch /done", "ls /done", 'network_mode = "no-network"')
    result = run_trial(task.write(tmp_path / "task"))
    assert result.reward == 1, result
