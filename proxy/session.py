"""A worker's post at one trial's gateway. It holds the log meanwhile, and obeys the supervisor.

Counts a trial's alarms, and says when one of the task's responses is due.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from tightbox.evidence.errors import LogError
from tightbox.evidence.log import Event, LogWriter
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.decision import Reason, Verdict
from tightbox.netpolicy.policy import CutPolicy, Policy
from tightbox.netpolicy.reactions import DEFAULT_HOLD, Action, Response
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.config import ProxyConfig
from tightbox.proxy.listeners import Listeners
from tightbox.proxy.messages import ProxyEvent, ProxyRequest, SessionChannel
from tightbox.proxy.scheduler import TimeSlice
from tightbox.system.ipc import ChannelClosed, close_all, unpack_pickle

_EFFECTS = {
    Action.CUT: "the network was cut",
    Action.PAUSE: "the trial was paused, with its network cut",
    Action.KILL: "the trial was killed",
    Action.RESUME: "the trial was resumed, with its network",
}


class ResponseTrigger:
    def __init__(self, responses: Sequence[Response]) -> None:
        self._responses = responses
        self._counts: Counter[Response] = Counter()

    def due(self, severity: Severity, pattern: str | None) -> list[Response]:
        """Count one alarm. Each response is due once, until `rearm`."""
        counted = [each for each in self._responses if each.counts(severity, pattern)]
        self._counts.update(counted)
        return [each for each in counted if self._counts[each] == each.count]

    def rearm(self) -> None:
        self._counts.clear()


class ProxySession:
    def __init__(
        self, channel: SessionChannel, policing: ProxyConfig, fds: list[int], turns: TimeSlice
    ) -> None:
        self._channel = channel
        self._log_fd, *gateway = fds
        self._files = [gateway.pop(0), gateway.pop(0)] if policing.has_mock_files else []
        self._mocks = policing.policy.mocks
        self._log = LogWriter(self._log_fd, policing.trial, policing.position)
        self._outbox: asyncio.Queue[ProxyEvent] = asyncio.Queue()
        self._warden = policing.make_context(self._log, self, turns)
        if policing.is_recording:
            from tightbox.proxy.mocks.record import RecordingWriter

            self._warden.tape = RecordingWriter(self._files[1])
        self._listeners = Listeners(self._warden, gateway)
        self._holds_log = True
        self._has_failed = False
        self._was_killed = False
        self._responder = ResponseTrigger(policing.responses)
        self._uncut: Policy | None = None
        """While the network is cut: the policy to go back to."""

    async def keep(self) -> None:
        """Serve until the supervisor says that the sandbox is gone, or is gone itself."""
        reporting = asyncio.create_task(self._report())
        try:
            self._listeners.open()
            while await self._obey(*await self._channel.get()):
                pass
            self._holds_log = False
            end = self._log.position
            self.tell({"type": "done", "count": end.count, "digest": end.digest, "size": end.size})
            await reporting
        except ChannelClosed:
            self.abandon()
        finally:
            self._holds_log = False
            reporting.cancel()
            await self._listeners.close()
            await asyncio.wait([reporting])
            self._channel.close()
            self._warden.close()
            close_all([self._log_fd, *self._files])

    def abandon(self) -> None:
        """The supervisor is gone. Close the network, and log what only this process knows."""
        if self._holds_log:
            self._holds_log = False
            self._listeners.shut()
            with suppress(LogError):
                self._warden.approvals.refuse_all("the trial's program ended")
                for visit in list(self._warden.visits):
                    visit.close()
                self._warden.recorder.count_repeats()

    def alarm(self, event: Event) -> None:
        self._outbox.put_nowait({"type": "alarm", "event": event})

    def fail(self, problem: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._listeners.shut()
            self._outbox.put_nowait({"type": "failed", "problem": problem})

    def kill(self) -> None:
        self._was_killed = True
        self._listeners.shut()
        self._outbox.put_nowait({"type": "stopped"})

    def tell(self, news: ProxyEvent) -> None:
        self._outbox.put_nowait(news)

    def respond(self, severity: Severity, pattern: str | None) -> None:
        for due in self._responder.due(severity, pattern):
            cause = f"{due.label} was set off by {due.describe_trigger()}"
            self._contain(due.action, cause, due.hold, rule=due.label)

    def _contain(self, action: Action, cause: str, hold: float, **fields: str) -> None:
        """The network closes here and now. What befalls the processes is the supervisor's job."""
        warden = self._warden
        severity = Severity.NOTICE if action is Action.RESUME else Severity.HIGH
        detail = f"{_EFFECTS[action]}: {cause}"
        if action is Action.RESUME:
            self._end_refused_visits()
        warden.recorder.event("containment", severity, action=action, **fields, detail=detail)
        if action is Action.RESUME:
            self._responder.rearm()
            warden.recorder.forget_patterns()
            warden.policy, self._uncut = self._uncut or warden.policy, None
        elif self._uncut is None:
            self._uncut = warden.policy
            # Its mocks answer nothing, but showing one the credential it requires is no leak.
            rules = self._uncut
            cut = CutPolicy(rules.allow, rules.deny, rules.mocks, on_deny=rules.on_deny)
            warden.follow(cut, "the network was cut")
        self.tell({"type": "contained", "action": action, "hold": hold})

    def _end_refused_visits(self) -> None:
        """A client would go on using them, and their alarms would set the responses off again."""
        for visit in list(self._warden.visits):
            if visit.decision.reason is Reason.NETWORK_CUT:
                visit.cut("the network was restored")
                visit.close()

    async def _obey(self, order: ProxyRequest, fds: list[int]) -> bool:
        """Returns whether more orders may follow."""
        recorder = self._warden.recorder
        try:
            match order["type"]:
                case "record":
                    recorder.event(
                        order["event_type"], Severity(order["severity"]), **order["fields"]
                    )
                case "leak":
                    finding = Finding(order["credential"], order["encoding"])
                    recorder.leaks([finding], order["where"], None, None, Verdict(order["verdict"]))
                case "change":
                    self._change_policy(unpack_pickle(fds[0]))
                case "move":
                    await self._move(unpack_pickle(fds[0]), fds[1:])
                case "answer":
                    was_open = self._warden.approvals.answer(
                        order["number"],
                        allow=order["allow"],
                        by=order["by"],
                        via=order["via"],
                        note=order["note"],
                    )
                    self.tell({"type": "answered", "was_open": was_open})
                case "contain":
                    cause = f"{order['by']} asked for it"
                    self._contain(Action(order["action"]), cause, DEFAULT_HOLD, by=order["by"])
                    self.tell({"type": "flushed"})
                case "flush":
                    await self._listeners.catch_up()
                    self._outbox.put_nowait({"type": "flushed"})
                case _:
                    self._warden.approvals.refuse_all("the trial ended")
                    await self._listeners.drain()
                    self._warden.approvals.refuse_all("the trial ended")
                    await self._listeners.close()
                    recorder.count_repeats()
                    self._report_mocks()
        except Exception as error:
            recorder.failure(error)
        return bool(order["type"] != "finish")

    async def _move(self, watched: tuple[Credential, ...], gateway: list[int]) -> None:
        """Serve the trial's next sandbox. Its policy, budgets and log carry on; mocks do not."""
        self._warden.approvals.refuse_all("the sandbox was replaced")
        await self._listeners.drain()
        await self._listeners.close()
        self._warden.watch_for(watched)
        self._warden.discard_mocks()
        self._listeners = Listeners(self._warden, gateway)
        if not (self._has_failed or self._was_killed):
            self._listeners.open()

    def _report_mocks(self) -> None:
        warden = self._warden
        if self._files:
            unrecorded = warden.tape.omitted if warden.tape else 0
            with open(self._files[0], "w", closefd=False) as file:
                file.write(json.dumps(warden.mocks.state(self._mocks) | {"unrecorded": unrecorded}))
        warden.discard_mocks()

    def _change_policy(self, policy: Policy) -> None:
        rules = [f"{rule.label}: {rule.describe()}" for rule in (*policy.allow, *policy.deny)]
        self._warden.recorder.event("policy", Severity.NOTICE, rules="; ".join(rules))
        if self._uncut:
            self._uncut, cut = policy, 0
        else:
            cut = self._warden.follow(policy, "the policy changed")
        self._outbox.put_nowait({"type": "changed", "cut": cut})

    async def _report(self) -> None:
        with suppress(ChannelClosed):
            while True:
                message = await self._outbox.get()
                await self._channel.put(message)
                if message["type"] == "done":
                    return
