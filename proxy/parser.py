"""A parser: a confined process that runs a `ParserSession` for each trial that it is given."""

import asyncio
import gc
import itertools
import json
import os
import sys
from collections import Counter

import uvloop

from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.policy import ANY_PUBLIC_HOST, CutPolicy, Policy
from tightbox.netpolicy.reactions import DEFAULT_HOLD, Action, Response
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker_client import BrokerClient
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.confinement import Confinement
from tightbox.proxy.context import CustomConfig, TrialContext
from tightbox.proxy.listeners import Listeners
from tightbox.proxy.messages import OpenInParser, ParserEvent, SessionRequest, problem_of
from tightbox.proxy.mocks.record import RecordingWriter
from tightbox.proxy.scheduler import Scheduler, TimeSlice
from tightbox.system.ipc import close_all, unpack_pickle
from tightbox.system.link import Link
from tightbox.system.stall import BEAT_SECONDS

_EFFECTS = {
    Action.CUT: "the network was cut",
    Action.PAUSE: "the trial was paused, with its network cut",
    Action.KILL: "the trial was killed",
    Action.RESUME: "the trial was resumed, with its network",
}

# While a thread computes, the loop waits this long for the interpreter after each system call.
_SWITCH_SECONDS = 0.0002
# Ended sessions hold TLS state that the collector cannot weigh, so alone it would wait too long.
_TRIALS_BETWEEN_COLLECTIONS = 64


class ParserSession:
    """Serves one trial's listeners, and handles the requests that the broker passes on."""

    def __init__(self, request: OpenInParser, fds: list[int], scheduler: Scheduler) -> None:
        link, pickled, *fds = fds
        config: ProxyConfig = unpack_pickle(pickled)
        self._requests: asyncio.Queue[tuple[SessionRequest, list[int]]] = asyncio.Queue()
        self._broker = BrokerClient(link, request["log_size"], self._on_request, self._on_lost)
        self._has_failed = self._was_killed = False
        self._alarm_counts: Counter[Response] = Counter()
        self._policy_before_cut: Policy | None = None
        self._first_policy, self._lent = config.policy, config.lent
        for file in config.lent:
            file.borrow(fds.pop(0))
        self._files = [fds.pop(0), fds.pop(0)] if config.has_mock_files else []
        self._mocks, self._responses = config.policy.mocks, config.responses
        time_slice = TimeSlice(scheduler)
        if isinstance(config, CustomConfig):
            self._context = config.make_context(self._broker, self, time_slice)
        else:
            self._context = TrialContext(config, self._broker, self, time_slice)
        if config.is_recording:
            self._context.recording = RecordingWriter(self._files[1])
        self._listeners = Listeners(self._context, fds)

    async def run(self) -> None:
        """Serve until the sandbox is gone, or the broker has given the trial up."""
        try:
            self._broker.send({"type": "opened"})
            self._listeners.open()
            while await self._handle(*await self._requests.get()):
                pass
        finally:
            await self._listeners.close()
            self._context.close()
            close_all(self._files)
            for file in self._lent:
                file.give_back()
            self._broker.send({"type": "finished"})
            self._broker.close()

    def fail(self, error: BaseException) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._listeners.shut()
            self._broker.send({"type": "failed", "problem": problem_of(error)})

    def kill(self) -> None:
        self._was_killed = True
        self._listeners.shut()
        self._broker.send({"type": "stopped"})

    def _on_request(self, request: SessionRequest, fds: list[int]) -> None:
        if request["type"] == "abandon":
            self._listeners.shut()
        self._requests.put_nowait((request, fds))

    def _on_lost(self) -> None:
        self._has_failed = True
        self._on_request({"type": "abandon"}, [])

    def respond(self, severity: Severity, pattern: str | None) -> None:
        """Count one alarm. Each of the task's responses is due once, until the trial resumes."""
        counted = [each for each in self._responses if each.counts(severity, pattern)]
        self._alarm_counts.update(counted)
        for due in [each for each in counted if self._alarm_counts[each] == each.count]:
            cause = f"{due.label} was set off by {due.describe_trigger()}"
            self._contain(due.action, cause, due.hold, rule=due.label)

    def would_respond(self, alarms: list[Severity]) -> bool:
        return any(
            0 < each.count - self._alarm_counts[each] <= sum(each.counts(s, None) for s in alarms)
            for each in self._responses
        )

    def _contain(self, action: Action, cause: str, hold: float, **fields: str) -> None:
        """The network closes here and now. The supervisor deals with the processes."""
        context = self._context
        severity = Severity.NOTICE if action is Action.RESUME else Severity.HIGH
        detail = f"{_EFFECTS[action]}: {cause}"
        context.recorder.release_look_ups()
        if action is Action.RESUME:
            self._close_refused_connections()
        context.recorder.event("containment", severity, action=action, **fields, detail=detail)
        if action is Action.RESUME:
            self._alarm_counts.clear()
            context.recorder.forget_patterns()
            context.policy = self._policy_before_cut or context.policy
            self._policy_before_cut = None
        elif self._policy_before_cut is None:
            rules = self._policy_before_cut = context.policy
            # Its mocks answer nothing, but showing one the credential it requires is no leak.
            cut = CutPolicy(rules.allow, rules.deny, rules.mocks, on_deny=rules.on_deny)
            self._apply_policy(cut, "the network was cut")
        self._broker.send({"type": "contained", "action": action, "hold": hold})

    def _close_refused_connections(self) -> None:
        """A client would go on using them, and their alarms would set the responses off again."""
        for connection in list(self._listeners.connections):
            if connection.decision.reason is Reason.NETWORK_CUT:
                connection.cut("the network was restored")
                connection.close()

    async def _handle(self, request: SessionRequest, fds: list[int]) -> bool:
        """Returns whether more requests may follow."""
        recorder = self._context.recorder
        try:
            match request["type"]:
                case "hide":
                    recorder.secrets.add(request["secret"])
                case "respond":
                    self._context.recorder.count_alarm(Severity(request["severity"]))
                case "change":
                    self._change_policy(unpack_pickle(fds[0]).applied_to(self._first_policy))
                case "move":
                    await self._move(unpack_pickle(fds[0]), fds[1:])
                case "answer":
                    self._broker.send(
                        {"type": "reply", "result": self._context.approvals.answer(request)}
                    )
                case "contain":
                    cause = f"{request['by']} asked for it"
                    self._contain(Action(request["action"]), cause, DEFAULT_HOLD, by=request["by"])
                    self._broker.send({"type": "reply", "result": True})
                case "flush":
                    await self._listeners.catch_up()
                    self._broker.send({"type": "reply", "result": True})
                case "finish":
                    self._context.approvals.refuse_all("the trial ended")
                    await self._listeners.drain()
                    self._context.approvals.refuse_all("the trial ended")
                    await self._listeners.close()
                    recorder.count_repeats()
                    self._report_mocks()
                case "abandon":
                    self._context.approvals.refuse_all("the trial's program ended")
                    await self._listeners.close()
                    recorder.count_repeats()
        except Exception as error:
            self.fail(error)
        return request["type"] not in ("finish", "abandon")

    async def _move(self, watched: tuple[Credential, ...], gateway: list[int]) -> None:
        """Serve the trial's next sandbox. Its policy, budgets and log carry on; mocks do not."""
        self._context.approvals.refuse_all("the sandbox was replaced")
        await self._listeners.drain()
        await self._listeners.close()
        self._context.recorder.release_look_ups()
        self._context.scanner = self._context.recorder.scanner = Scanner(watched)
        self._context.reset_mocks()
        self._listeners = Listeners(self._context, gateway)
        if not (self._has_failed or self._was_killed):
            self._listeners.open()

    def _report_mocks(self) -> None:
        context = self._context
        if self._files:
            unrecorded = context.recording.omitted if context.recording else 0
            state = context.mocks.state(self._mocks) | {"unrecorded": unrecorded}
            with open(self._files[0], "w", closefd=False) as file:
                file.write(json.dumps(state))
        context.reset_mocks()

    def _apply_policy(self, policy: Policy, cause: str) -> int:
        """In one step, so that no byte moves in between. Returns how many connections it cut."""
        self._context.policy = policy
        self._context.approvals.refuse_all(cause)
        return sum(not each.follow_new_policy() for each in list(self._listeners.connections))

    def _change_policy(self, policy: Policy) -> None:
        rules = [f"{rule.label}: {rule.describe()}" for rule in (*policy.allow, *policy.deny)]
        rules += [f"{policy.open_label}: {ANY_PUBLIC_HOST}"] * policy.open
        self._context.recorder.release_look_ups()
        self._context.recorder.event("policy", Severity.NOTICE, rules="; ".join(rules))
        if self._policy_before_cut:
            self._policy_before_cut, cut = policy, 0
        else:
            cut = self._apply_policy(policy, "the policy changed")
        self._broker.send({"type": "reply", "result": cut})


class _Parser:
    def __init__(self, link: int) -> None:
        # With no broker there is nobody to report to. Exiting closes every gateway at once.
        self._link = Link[ParserEvent, OpenInParser](link, self._open, lambda: os._exit(0))
        self._scheduler = Scheduler()
        self._sessions: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count(1)

    async def serve(self) -> None:
        while True:
            self._link.send({"type": "beat"})
            await asyncio.sleep(BEAT_SECONDS)

    def _open(self, request: OpenInParser, fds: list[int]) -> None:
        try:
            session = ParserSession(request, fds, self._scheduler)
        except Exception as error:
            self._link.send({"type": "failed", "problem": problem_of(error)})
            return
        task = asyncio.Task(session.run(), loop=asyncio.get_running_loop(), eager_start=True)
        self._sessions.add(task)
        task.add_done_callback(self._sessions.discard)
        if next(self._numbers) % _TRIALS_BETWEEN_COLLECTIONS == 0:
            gc.collect()


def run(link: int, confinement: Confinement) -> None:
    """`confinement` has been applied."""
    sys.setswitchinterval(_SWITCH_SECONDS)

    async def serve() -> None:
        confinement.complete()
        await _Parser(link).serve()

    uvloop.run(serve())
