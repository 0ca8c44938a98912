"""Parsers start as they are needed, and one that dies or stalls ends only its own trials."""

import asyncio
import os
import resource
import signal
import socket
import threading
import time
from contextlib import AsyncExitStack, contextmanager
from types import SimpleNamespace

import pytest

from tests.lab.callers import child_named, eventually, live_processes
from tests.lab.parsers import new_proxy, parsers_of
from tests.lab.trials import ALLOWING
from tightbox import Batch, BatchTrial
from tightbox.api.runtime import get_runtime
from tightbox.evidence.verify import verify_trial
from tightbox.proxy.broker.parsers import least_loaded
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.trial.agent import Trial

FETCH = ["curl", "-sSf", "https://allowed.test/"]


def together(trials, count, act):
    """Opens so many trials, has each make a request, and awaits `act` with them."""

    async def run():
        async with AsyncExitStack() as stack:
            task = trials.load(ALLOWING)
            opened = [
                await stack.enter_async_context(Trial(task, trials.supervisor))
                for _ in range(count)
            ]
            for trial in opened:
                assert (await trial.capture(FETCH, b"")).exit_code == 0
                await trial.events()
            await asyncio.wait_for(act(*opened), 60)
        return opened

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("loads", "most", "chosen"),
    [
        ("", 1, None),
        ("1 0", 8, 1),
        ("1 0!", 8, 1),
        ("1 1 1", 8, None),
        ("2 1 1", 3, 1),
        ("2 1 2 2", 8, 1),
        ("2 1! 3 3", 8, 0),
        ("3 3 3 3", 8, None),
        ("1! 1! 1! 1!", 8, None),
        ("4 3! 4 4", 4, 1),
    ],
)
def test_past_four_parsers_another_starts_only_if_each_is_busy_or_full(loads, most, chosen):
    """A load is a parser's number of trials, with a mark if it is busy."""
    parsers = [SimpleNamespace(trials=range(int(e[0])), is_busy="!" in e) for e in loads.split()]
    assert least_loaded(parsers, most) is (None if chosen is None else parsers[chosen])


def test_a_trial_that_sends_nothing_needs_no_parser(trials, network):
    with new_proxy(trials, 2) as supervisor:
        assert trials.shell(ALLOWING, "true").trial.parser_pid is None
        assert supervisor.broker_pid not in {parent for parent, _ in live_processes().values()}
        first, second = (trials.run(ALLOWING, FETCH).trial.parser_pid for _ in range(2))
        assert [first] == [second] == parsers_of(supervisor.broker_pid)


@pytest.mark.parametrize(
    ("blow", "problem"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stalled")], ids=str
)
def test_a_parser_takes_only_its_own_trials_with_it(trials, network, blow, problem):
    async def strike(first, second, third):
        assert first.parser_pid == third.parser_pid != second.parser_pid
        # Nor does the process that they were forked from take any.
        server = set(live_processes()) - set(parsers_of(broker))
        (server,) = (pid for pid in server if live_processes().get(pid, [0])[0] == broker)
        os.kill(server, signal.SIGKILL)
        os.kill(first.parser_pid, blow)
        await first.stopped.wait()
        await third.stopped.wait()
        assert (await second.capture(FETCH, b"")).exit_code == 0

    with new_proxy(trials, 2) as supervisor:
        broker = supervisor.broker_pid
        opened = together(trials, 3, strike)
        assert [verify_trial(each.folder).intact for each in opened] == [False, True, False]
        assert f"The proxy {problem}" in opened[0].summary["problem"]
        assert eventually(lambda: parsers_of(broker) == [opened[1].parser_pid])

        async def replaced(first, second):
            assert first.parser_pid != second.parser_pid

        assert all(each.summary["complete"] for each in together(trials, 2, replaced))


def test_a_command_is_logged_before_its_request_even_if_the_broker_lags(boxes):
    with boxes.new("mocks: [{host: a.test}]") as box:
        box.exec("curl a.test")
        os.kill(broker := get_runtime().supervisor.broker_pid, signal.SIGSTOP)
        threading.Timer(0.3, os.kill, [broker, signal.SIGCONT]).start()
        box.exec("curl evil.test")
        order = [each["type"] for each in box.events() if each["type"] in ("exec", "http")]
    assert order == ["exec", "http"] * 2


def test_a_batch_retries_the_trials_that_a_stalled_broker_held_up(boxes):
    stopped = []

    def stop_the_broker(*_):
        if not stopped:
            stopped.append(time.monotonic())
            os.kill(get_runtime().supervisor.broker_pid, signal.SIGSTOP)

    task = boxes.task("mocks: [{host: a.test}]")
    trials = [BatchTrial(task, "curl -s evil.test; sleep 1; curl -fm 2 a.test")] * 2
    batch = Batch(trials, boxes.folder / "out", jobs=2, on_alarm=stop_the_broker)
    results = batch.run().results
    assert [(each.status, each.attempts) for each in results] == [("completed", 2)] * 2
    first = verify_trial(boxes.folder / "out/trials/1/1")
    assert not first.intact
    assert "stalled" in (boxes.folder / "out/trials/1/1/trial.json").read_text()


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "\u0663"])
def test_a_wrong_number_of_parsers_is_refused(trials, value):
    with pytest.raises(SandboxError, match="TIGHTBOX_PARSERS"), new_proxy(trials, value):
        pass


@contextmanager
def room_for(count, pid):
    """Meanwhile the process can open only so many more descriptors."""
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = [fd for fd in range(max(used) + count + 2) if fd not in used]
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[count], before[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def test_a_trial_that_the_broker_has_no_room_for_fails_alone(trials, network):
    async def crowd(first):
        with room_for(2, trials.supervisor.broker_pid):
            async with Trial(first.task, trials.supervisor) as second:
                await second.stopped.wait()
        assert not second.summary["complete"]
        assert (await first.capture(FETCH, b"")).exit_code == 0

    with new_proxy(trials, 1):
        (first,) = together(trials, 1, crowd)
    assert verify_trial(first.folder).intact


def test_a_trial_that_the_broker_gives_up_is_incomplete(trials, network):
    async def give_up(trial):
        with socket.socket(fileno=os.dup(trials.supervisor._broker.channel.fileno())) as channel:
            channel.shutdown(socket.SHUT_WR)
        await trial.stopped.wait()

    with new_proxy(trials, 1):
        (trial,) = together(trials, 1, give_up)
    assert not verify_trial(trial.folder).intact


def test_a_stopped_broker_does_not_outlive_its_caller(me):
    with me.start("mocks: [{host: a.test, body: hi}]", "sh", "-c", "curl a.test; echo; cat") as run:
        assert run.stdout.readline() == "hi\n"
        broker = child_named(run.pid, "broker.main")
        ours = {broker, *(pid for pid, (up, _) in live_processes().items() if up == broker)}
        os.kill(broker, signal.SIGSTOP)
        run.kill()
    assert eventually(lambda: ours.isdisjoint(live_processes()))


def test_an_answer_that_comes_after_a_failure_is_told_of_it(boxes):
    with boxes.new("mocks: [{host: a.test, ask: true}]") as box:
        box.spawn("curl a.test")
        (question,) = eventually(box.held)
        os.kill(get_runtime().supervisor.broker_pid, signal.SIGKILL)
        with pytest.raises(SandboxError, match="The proxy died"):
            box.approve(question)


def test_a_batchs_agent_does_not_wait_for_a_parser_to_start(boxes, monkeypatch):
    async def launch(trial, command, real=Trial.launch):
        has_parser.append(trial.parser_pid is not None)
        return await real(trial, command)

    has_parser = []
    monkeypatch.setattr(Trial, "launch", launch)
    for number, text in enumerate(("mocks: [{host: a.test}]", ALLOWING, "")):
        Batch([BatchTrial(boxes.task(text), "true")], boxes.folder / f"out-{number}").run()
    assert has_parser == [True, True, False]
