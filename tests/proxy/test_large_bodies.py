"""A large body is judged in a thread, and no less strictly for that."""

import threading
from dataclasses import replace

from tests.lab.callers import PROJECT
from tests.lab.trials import allowing
from tightbox.netpolicy.policy import Policy
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Trial

MODEL_API = allowing("{host: allowed.test, preset: model-api}")
CLIENT = r"""
import json, socket
def call(rows, **more):
    body = json.dumps({**more, "rows": [{"a": 1}] * rows}).encode()
    connection = socket.create_connection(("allowed.test", 80))
    head = b"POST /v1/messages HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % len(body) + body)
    return connection
"""


def test_a_large_body_is_judged_even_if_its_client_leaves_at_once(trials, network):
    script = """
print(call(4000).recv(12).decode())
print(call(4000, tools=[{"type": "web_search"}]).recv(12).decode())
call(4000, tools=[{"type": "mcp"}]).close()
"""
    outcome = trials.python(MODEL_API, CLIENT + script)
    assert outcome.stdout.split()[1::2] == ["200", "403"]
    refusals = outcome.events(type="http", reason="hosted-tool")
    assert [event["detail"] for event in refusals] == ["web_search", "mcp"]
    assert len(network.http.seen) == 1


class GatedPolicy(Policy):
    """Judging a body and answering one look-up can only end if they overlap."""

    begun, answered = threading.Event(), threading.Event()

    def judge_body(self, *arguments):
        self.begun.set()
        assert self.answered.wait(10)
        return super().judge_body(*arguments)

    def judge_name(self, host):
        if self.begun.is_set():
            self.answered.set()
        return super().judge_name(host)


def test_the_worker_serves_others_while_it_judges(trials, network, monkeypatch):
    class Gated(Trial):
        def _proxy_config(self):
            return replace(super()._proxy_config(), policy=GatedPolicy(self.task.policy.allow))

    script = """
import select
connection = call(4000)
while not select.select([connection], [], [], 0.02)[0]:
    socket.gethostbyname("allowed.test")
print(connection.recv(12).decode())
"""
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    with Supervisor() as trials.supervisor:
        outcome = trials.run(MODEL_API, ["python3", "-"], CLIENT + script, make_trial=Gated)
    assert outcome.stdout == "HTTP/1.1 200\n"
