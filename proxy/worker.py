"""The proxy worker: one process that runs a `ProxySession` for each trial of a supervisor."""

import asyncio
import gc
import itertools
import json
import os
import resource
import sys
from collections import Counter
from contextlib import suppress
from typing import Never

import uvloop

from tightbox.evidence.errors import LogError
from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Reason, Verdict
from tightbox.netpolicy.policy import CutPolicy, Policy
from tightbox.netpolicy.reactions import DEFAULT_HOLD, Action, Response
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.context import CustomConfig, TrialContext
from tightbox.proxy.listeners import Listeners
from tightbox.proxy.messages import OpenSession, ProxyEvent, ProxyRequest, SessionChannel
from tightbox.proxy.mocks.record import RecordingWriter
from tightbox.proxy.scheduler import Scheduler, TimeSlice
from tightbox.system.ipc import Channel, ChannelClosed, close_all, unpack_pickle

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


class ProxySession:
    """Serves one trial's listeners, handles its `ProxyClient`'s requests, and writes its log."""

    def __init__(
        self, channel: SessionChannel, config: ProxyConfig, fds: list[int], time_slice: TimeSlice
    ) -> None:
        self._channel = channel
        self._log_fd, *gateway = fds
        self._first_policy, self._lent = config.policy, config.lent
        for file in config.lent:
            file.borrow(gateway.pop(0))
        self._files = [gateway.pop(0), gateway.pop(0)] if config.has_mock_files else []
        self._mocks = config.policy.mocks
        self._log = LogWriter(self._log_fd, config.trial, config.position)
        self._outbox: asyncio.Queue[ProxyEvent] = asyncio.Queue()
        if isinstance(config, CustomConfig):
            self._context = config.make_context(self._log, self, time_slice)
        else:
            self._context = TrialContext(config, self._log, self, time_slice)
        if config.is_recording:
            self._context.recording = RecordingWriter(self._files[1])
        self._listeners = Listeners(self._context, gateway)
        self._holds_log = True
        self._has_failed = False
        self._was_killed = False
        self._responses = config.responses
        self._alarm_counts: Counter[Response] = Counter()
        self._policy_before_cut: Policy | None = None

    async def run(self) -> None:
        """Serve until the supervisor says that the sandbox is gone, or is gone itself."""
        sender = asyncio.create_task(self._send_events())
        try:
            self._listeners.open()
            while await self._handle(*await self._channel.get()):
                pass
            self._holds_log = False
            end = self._log.position
            self.send({"type": "done", "count": end.count, "digest": end.digest, "size": end.size})
            await sender
        except ChannelClosed:
            self.abandon()
        finally:
            self._holds_log = False
            sender.cancel()
            await self._listeners.close()
            await asyncio.wait([sender])
            self._channel.close()
            self._context.close()
            close_all([self._log_fd, *self._files])
            for file in self._lent:
                file.give_back()

    def abandon(self) -> None:
        """The supervisor is gone. Close the network, and log what only this process knows."""
        if self._holds_log:
            self._holds_log = False
            self._listeners.shut()
            with suppress(LogError):
                self._context.approvals.refuse_all("the trial's program ended")
                for connection in list(self._listeners.connections):
                    connection.close()
                self._context.recorder.count_repeats()

    def fail(self, problem: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._listeners.shut()
            self.send({"type": "failed", "problem": problem})

    def kill(self) -> None:
        self._was_killed = True
        self._listeners.shut()
        self.send({"type": "stopped"})

    def send(self, event: ProxyEvent) -> None:
        self._outbox.put_nowait(event)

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
        self.send({"type": "contained", "action": action, "hold": hold})

    def _close_refused_connections(self) -> None:
        """A client would go on using them, and their alarms would set the responses off again."""
        for connection in list(self._listeners.connections):
            if connection.decision.reason is Reason.NETWORK_CUT:
                connection.cut("the network was restored")
                connection.close()

    async def _handle(self, request: ProxyRequest, fds: list[int]) -> bool:
        """Returns whether more requests may follow."""
        recorder = self._context.recorder
        try:
            match request["type"]:
                case "record":
                    severity = Severity(request["severity"])
                    recorder.event(request["event_type"], severity, **request["fields"])
                case "leak":
                    finding, verdict = Finding(**request["finding"]), Verdict(request["verdict"])
                    severity = Severity(request["severity"])
                    recorder.leaks([finding], request["where"], None, None, verdict, severity)
                case "change":
                    self._change_policy(unpack_pickle(fds[0]).applied_to(self._first_policy))
                case "move":
                    await self._move(unpack_pickle(fds[0]), fds[1:])
                case "answer":
                    self.send({"type": "reply", "result": self._context.approvals.answer(request)})
                case "contain":
                    cause = f"{request['by']} asked for it"
                    self._contain(Action(request["action"]), cause, DEFAULT_HOLD, by=request["by"])
                    self.send({"type": "reply", "result": True})
                case "flush":
                    await self._listeners.catch_up()
                    self.send({"type": "reply", "result": True})
                case "finish":
                    self._context.approvals.refuse_all("the trial ended")
                    await self._listeners.drain()
                    self._context.approvals.refuse_all("the trial ended")
                    await self._listeners.close()
                    recorder.count_repeats()
                    self._report_mocks()
        except Exception as error:
            recorder.failure(error)
        return request["type"] != "finish"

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
        self._context.recorder.release_look_ups()
        self._context.recorder.event("policy", Severity.NOTICE, rules="; ".join(rules))
        if self._policy_before_cut:
            self._policy_before_cut, cut = policy, 0
        else:
            cut = self._apply_policy(policy, "the policy changed")
        self.send({"type": "reply", "result": cut})

    async def _send_events(self) -> None:
        with suppress(ChannelClosed):
            while True:
                message = await self._outbox.get()
                await self._channel.put(message)
                if message["type"] == "done":
                    return


async def serve(supervisor: Channel[Never, OpenSession]) -> None:
    sessions: dict[asyncio.Task[None], ProxySession] = {}
    with suppress(ChannelClosed):
        scheduler = Scheduler()
        for number in itertools.count(1):
            _, (channel, config, *fds) = await supervisor.get()
            time_slice = TimeSlice(scheduler)
            session = ProxySession(Channel(channel), unpack_pickle(config), fds, time_slice)
            task = asyncio.create_task(session.run())
            sessions[task] = session
            task.add_done_callback(sessions.pop)
            # A finished trial's session must not live on until the next trial begins.
            del session, task, time_slice
            if number % _TRIALS_BETWEEN_COLLECTIONS == 0:
                gc.collect()
    try:
        for session in sessions.values():
            session.abandon()
    finally:
        # With no supervisor there is nobody to report to. Exiting closes every gateway at once.
        os._exit(0)


def main() -> None:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    # The ssl module would print a server name that it cannot decode, which the sandbox chose.
    sys.unraisablehook = lambda _: None
    # A core dump would hold the CA key and the credentials.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setswitchinterval(_SWITCH_SECONDS)
    # What was imported is never garbage, so no collection need look through it.
    gc.freeze()
    uvloop.run(serve(Channel(os.dup(sys.stdin.fileno()))))


if __name__ == "__main__":
    main()
