"""A large body is judged in a thread, and no less strictly for that."""

import sys
import threading
from copy import copy
from dataclasses import replace

import pytest

from tests.lab.callers import PROJECT
from tests.lab.trials import allowing
from tightbox.netpolicy.mocks.match import Conditions
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.presets import hosted_tools, model_body
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Trial

MODEL_API = allowing("{host: allowed.test, preset: model-api}")
CLIENT = r"""
import json, socket
def call(rows, host=b"allowed.test", **more):
    body = json.dumps({**more, "rows": [{"a": 1}] * rows}).encode()
    connection = socket.create_connection((host, 80))
    head = b"POST /v1/messages HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % (host, len(body)) + body)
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

    def judge(self, request):
        if request.body:
            assert threading.current_thread() is not threading.main_thread()
        return super().judge(request)

    def judge_name(self, host):
        if self.begun.is_set():
            self.answered.set()
        return super().judge_name(host)


def test_the_worker_serves_others_while_it_judges(trials, network, monkeypatch):
    """Both calls miss a mock first. The second is refused, and so is given advice."""
    task = MODEL_API + "mocks:\n"
    for host in ("allowed.test", "shop.test"):
        task += f"  - {{host: {host}, path: /v1/messages, match: {{json: {{a: 1}}}}}}\n"

    class Gated(Trial):
        def _proxy_config(self):
            policy = copy(self.task.policy)
            policy.__class__ = GatedPolicy
            return replace(super()._proxy_config(), policy=policy)

    script = """
import select
connection = call(4000)
while not select.select([connection], [], [], 0.02)[0]:
    socket.gethostbyname("allowed.test")
print(connection.recv(12).decode())
print(call(4000, b"shop.test").recv(12).decode())
"""
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    with Supervisor() as trials.supervisor:
        outcome = trials.run(task, ["python3", "-"], CLIENT + script, make_trial=Gated)
    assert outcome.stdout == "HTTP/1.1 200\nHTTP/1.1 403\n"


@pytest.mark.parametrize("number", [b"7", b"0.5"])
@pytest.mark.parametrize(
    ("read", "passes"),
    [(model_body.parse, 1), (lambda body: Conditions(json="1").may_fit_body(body, {}), 2)],
)
def test_other_threads_may_run_between_the_numbers_of_a_body(read, passes, number):
    """The interpreter's lock changes hands only where Python code runs."""
    events = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        read(b'{"a": [%s]}' % b",".join([number] * 1000))
    finally:
        sys.setprofile(None)
    assert events.count("call") >= 1000 * passes


def test_a_key_too_long_to_fold_at_once_is_refused():
    with pytest.raises(model_body.UnreadableBody, match="a key is too long"):
        list(hosted_tools.hosted_tools_in({"k" * 1_000_001: 1}, ()))
