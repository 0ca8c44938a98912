"""Harbor's own agent, which installs tmux and types into it, against a scripted model."""

import json

from tests.harbor.jobs import harbor_run
from tests.harbor.tasks import HarborTask
from tests.images.bases import base_image, serve_packages
from tests.lab.callers import Caller


def test_terminus_solves_a_task_through_its_terminal(network, scratch):
    def answer(handler, _):
        typed = [{"keystrokes": "echo $((6 * 7)) > /answer\n", "duration": 1}]
        turn = {"analysis": "", "plan": "", "commands": typed, "task_complete": True}
        message = {"role": "assistant", "content": json.dumps(turn)}
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        handler.reply(json.dumps({"id": "1", "choices": [choice], "usage": usage}).encode())

    serve_packages(network)
    network.http.routes["/v1/"] = answer
    person = Caller("ordinary", scratch)
    person.env["OPENAI_API_KEY"] = "made-up"
    person.task("network: {allow: [{host: allowed.test, preset: apt-mirror}]}")
    keys = f'docker_image = "{base_image("python")}"'
    task = HarborTask(None, "", "test $(cat /answer) = 42", keys).write(person.folder / "task")
    agent = ("--agent", "terminus-2", "--model", "openai/scripted")
    agent += ("--ak", "api_base=http://allowed.test/v1", "--ak", "record_terminal_session=false")
    done, (trial,) = harbor_run(person, task, *agent, "--ek", "task=task.yaml")
    assert (trial.reward, trial.error) == (1, None), done.stdout + done.stderr
