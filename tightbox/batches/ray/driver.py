"""A batch's driver tracks which of a cluster's nodes may run which task, and sends them attempts.

It joins a cluster that exists, and never starts one. A node starts with no task that it may run.
"""

import asyncio
import logging
import math
import re
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import ray
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tightbox.audits import recheck
from tightbox.audits.statement import counted
from tightbox.batches.layout import KEYS_NAME
from tightbox.batches.plan import LoadedTask, PlannedTrial, Requirements
from tightbox.batches.ray import worker
from tightbox.batches.ray.download import EvidenceReceiver
from tightbox.batches.ray.upload import Packer, TaskBundle, obstacles
from tightbox.batches.results import NodeReport
from tightbox.batches.spec import BatchError, NodeLost, raise_problems
from tightbox.evidence.alarms.dispatcher import Dispatcher
from tightbox.evidence.alarms.sinks import OpenSink, SinkError, open_sinks
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import write_atomically
from tightbox.evidence.keys import fingerprint, public_pem
from tightbox.evidence.log import Event
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.spec import size_text
from tightbox.version import __version__

_POLL_SECONDS = 0.5
_POLL_SECONDS_FOR_LOSS = 1
_SECONDS_TO_CHECK = 600
_MAX_PROBLEM = 2000
_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_NEW_NODE = 60
_SECONDS_TO_STOP = 15
_NOT_EVIDENCE = "The node returned something other than evidence."

_remote: Callable[[Any], Any] = cache(ray.remote)


@dataclass(frozen=True, slots=True)
class Resources:
    """What a task needs, or what a node has."""

    cpus: float
    memory: int

    @classmethod
    def of(cls, task: Task) -> Self:
        """The default limits are generous bounds, and no estimate: only stated ones count."""
        own, graders = task.sandbox.limits, task.grader.limits if task.grader else None
        cpus = max(own.cpus or 1, (graders and graders.cpus) or 0)
        memory = max(own.memory or 0, (graders and graders.memory) or 0)
        # Ray takes fractions only below one.
        return cls(cpus if cpus < 1 else math.ceil(cpus), memory)

    def fits(self, other: Self) -> bool:
        return self.cpus <= other.cpus and self.memory <= other.memory

    def __str__(self) -> str:
        return counted(self.cpus, "CPU") + f" and {size_text(self.memory)}" * bool(self.memory)


@dataclass(slots=True)
class Node:
    id: str
    name: str
    size: Resources
    key: bytes = b""
    """The public key that it first presented."""
    passed: set[Path] = field(default_factory=set)
    """The tasks whose pre-flight held on it."""
    problems: dict[Path, str] = field(default_factory=dict)
    checked: float = 0
    """When its pre-flights last ended."""
    is_lost: bool = False
    trials: int = 0
    checking: asyncio.Task[None] | None = None


class NodeRegistry:
    """Watches the cluster, and runs each task's pre-flight on each node, and again at intervals."""

    def __init__(self, bundle_of: Callable[[LoadedTask], Awaitable[TaskBundle]]) -> None:
        self._tasks: dict[Path, LoadedTask] = {}
        self._bundle_of = bundle_of
        self._watching: asyncio.Task[None] | None = None
        self._nodes: dict[str, Node] = {}

    @property
    def reports(self) -> list[NodeReport]:
        return [
            NodeReport(
                each.name, each.trials, each.is_lost, [*dict.fromkeys(each.problems.values())]
            )
            for each in self._nodes.values()
            if each.passed or each.problems
        ]

    @property
    def capacity(self) -> int:
        """What the nodes can hold of the smallest task, and one more for each to go on with."""
        least = min(Resources.of(each.task).cpus for each in self._tasks.values())
        working = (each for each in self._nodes.values() if each.passed and not each.is_lost)
        return sum(int(each.size.cpus / least) + 1 for each in working) or 1

    async def open(self, tasks: Sequence[LoadedTask]) -> None:
        """Raises `BatchError` unless each task has a node."""
        # A task's first workspace stands for the others.
        self._tasks = {each.task.path: each for each in reversed(tasks)}
        await self._poll()
        sizes = [each.size for each in self._nodes.values()]
        largest = max(sizes, key=lambda size: (size.cpus, size.memory), default=Resources(0, 0))
        raise_problems(
            [
                f"{path}: It needs {need}, which no node has. The largest has {largest}. "
                "Lower sandbox.limits, or add a larger node."
                for path, loaded in self._tasks.items()
                if not any(map((need := Resources.of(loaded.task)).fits, sizes))
            ]
        )
        self._watching = asyncio.create_task(self._watch())
        await asyncio.gather(*(each.checking for each in self._nodes.values() if each.checking))
        for loaded in self._tasks.values():
            await self.nodes_for(loaded.task, timeout=0)

    async def nodes_for(self, task: Task, timeout: float) -> list[Node]:
        """Waits for nodes that are being checked, and that long for a new one."""
        deadline = time.monotonic() + timeout
        while True:
            living = [each for each in self._nodes.values() if not each.is_lost]
            if passed := [each for each in living if task.path in each.passed]:
                return passed
            is_checking = any(each.checking and not each.checking.done() for each in living)
            if not is_checking and time.monotonic() >= deadline:
                causes = [
                    f"  {each.name}: {each.problems.get(task.path, 'It was lost.')}"
                    for each in self._nodes.values()
                    if task.path in {*each.problems, *each.passed}
                ]
                raise_problems([f"{task.path}: No node can run it. Mend one, or add one.", *causes])
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self) -> None:
        tasks = [*filter(None, (self._watching, *(each.checking for each in self._nodes.values())))]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            # Ray's head may come back. If it does not, Ray ends this process.
            with suppress(RayError):
                await self._poll()

    async def _poll(self) -> None:
        for listed in await in_thread(ray.nodes):
            id, resources = listed["NodeID"], listed["Resources"]
            if id in self._nodes:
                node = self._nodes[id]
                node.is_lost = not listed["Alive"]
                is_due = recheck.now() - node.checked >= recheck.INTERVAL.total_seconds()
                if is_due and not node.is_lost and node.checking and node.checking.done():
                    node.checking = asyncio.create_task(self._check(node))
            elif listed["Alive"]:
                size = Resources(resources.get("CPU", 0), int(resources.get("memory", 0)))
                node = self._nodes[id] = Node(id, f"{listed['NodeManagerAddress']}/{id[:8]}", size)
                node.checking = asyncio.create_task(self._check(node))

    async def _check(self, node: Node) -> None:
        for path, loaded in self._tasks.items():
            if Resources.of(loaded.task).fits(node.size):
                try:
                    problem = await self._problem_of(node, loaded)
                except TimeoutError:
                    problem = "Its pre-flight did not end in time."
                except (RayError, OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
                    problem = f"Its pre-flight failed: {_last_line(error)}"
                if problem:
                    node.problems[path] = problem[:_MAX_PROBLEM]
                    node.passed.discard(path)
                else:
                    node.problems.pop(path, None)
                    node.passed.add(path)
        node.checked = recheck.now()

    async def _problem_of(self, node: Node, loaded: LoadedTask) -> str | None:
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        if not node.key:
            call = _remote_call(_node_version, num_cpus=0, scheduling_strategy=there)
            if (found := await _reply(call(), _SECONDS_TO_CHECK)) != __version__:
                return f"It has tightbox {found}, and the driver has {__version__}."
        seconds = _SECONDS_TO_CHECK + (loaded.task.setup.time_limit if loaded.task.setup else 0)
        check = _remote_call(worker.check, num_cpus=0, scheduling_strategy=there)
        pem, problems = await _reply(check(await self._bundle_of(loaded)), seconds)
        if problems:
            return f"{loaded.task.name}: {' '.join(problems)}"
        if not isinstance(key := load_pem_public_key(pem), Ed25519PublicKey):
            return "Its key is not an Ed25519 key."
        node.key = node.key or public_pem(key)
        return None


def _remote_call[**P, T](function: Callable[P, T], **options: object) -> Callable[P, Awaitable[T]]:
    """`function` as one of Ray's tasks, which Ray never retries."""
    call: Callable[P, Awaitable[T]] = _remote(function).options(max_retries=0, **options).remote
    return call


async def _reply[T](reference: Awaitable[T], seconds: float) -> T:
    try:
        return await asyncio.wait_for(reference, seconds)
    except (TimeoutError, asyncio.CancelledError):
        ray.cancel(reference)
        raise


def _last_line(error: BaseException) -> str:
    """Ray puts a traceback before a remote error."""
    cause = getattr(error, "cause", error)
    return f"{type(cause).__name__}: {str(cause).strip().rpartition('\n')[2]}"


def _version_call() -> Callable[[], str]:
    # A nested function travels by value, so it works whatever the node has installed.
    def version() -> str:
        return str(__import__("tightbox").__version__)

    return version


_node_version = _version_call()


def _connect(address: str) -> bool:
    """Returns False if this program had joined one already, which is then used."""
    if ray.is_initialized():
        return False
    if address != "auto":
        _reach(address)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        # Its errors have no common class.
        cause = str(error).strip().partition("\n")[0]
        raise BatchError(
            f"Cannot join Ray at {address}: {cause.rstrip('.')}. The driver must be on one of its "
            "machines, and have its token if it has one."
        ) from None
    return True


def _reach(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not (found and 0 < int(found[3]) < 0x10000):
        raise BatchError(
            f"{quoted(address)} is not the address of Ray's head. Give HOST:PORT, like "
            "head.example.com:6379, or auto, on one of the cluster's machines."
        )
    try:
        socket.create_connection((found[1] or found[2], int(found[3])), _SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BatchError(f"Cannot reach Ray at {address}: {cause}. Check the address.") from None


class RayRunner:
    """The `Runner` for a Ray cluster."""

    def __init__(self, address: str, folder: Path, requirements: Requirements) -> None:
        self._address = address
        self._folder = folder
        self._requirements = requirements
        self._packer = Packer(requirements, ray.put)
        self._bundles: dict[LoadedTask, asyncio.Future[TaskBundle]] = {}
        self._sinks: dict[Path, list[OpenSink]] = {}
        self._dispatcher = Dispatcher()
        self._registry = NodeRegistry(self._bundle_of)
        self._has_connected = False

    @property
    def capacity(self) -> int:
        return self._registry.capacity

    @property
    def nodes(self) -> list[NodeReport]:
        return self._registry.reports

    async def prepare(self, plan: Sequence[PlannedTrial]) -> None:
        raise_problems([problem for each in plan for problem in obstacles(each)])
        tasks = [*dict.fromkeys(each.loaded for each in plan)]
        await in_thread(lambda: self._check_here(tasks))
        self._has_connected = await in_thread(
            lambda: _connect(self._address), undo=lambda is_ours: is_ours and ray.shutdown()
        )
        await self._registry.open(tasks)

    async def attempt(
        self, planned: PlannedTrial, folder: Path, on_alarm: Callable[[Event], None]
    ) -> str | None:
        task = planned.loaded.task
        if gate := planned.loaded.gate:
            # Only this machine has the ceiling's keys and revocations.
            await in_thread(gate.check_standing)
        receiver = EvidenceReceiver(planned, folder, self._sinks[task.path], self._dispatcher)
        try:
            bundle = await self._bundle_of(planned.loaded)
            nodes = await self._registry.nodes_for(task, _SECONDS_FOR_A_NEW_NODE)
            need = Resources.of(task)
            stream = _remote_call(
                worker.run,
                num_cpus=need.cpus,
                memory=need.memory or None,
                label_selector={"ray.io/node-id": f"in({','.join(each.id for each in nodes)})"},
            )(bundle, planned.request)
            receiving = asyncio.create_task(self._receive(stream, nodes, receiver, on_alarm))
            return await _follow(stream, receiving, nodes)
        except RayTaskError as error:
            return f"It failed on its node: {_last_line(error)}"
        except RayError as error:
            raise NodeLost(f"Its node or worker was lost ({type(error).__name__}).") from None
        except (EvidenceError, OSError) as error:
            return str(error)
        finally:
            receiver.close()

    async def close(self) -> None:
        await self._registry.close()
        await in_thread(self._dispatcher.close_at_exit)
        if self._has_connected:
            await in_thread(ray.shutdown)

    def _check_here(self, tasks: Sequence[LoadedTask]) -> None:
        """The sinks, and what depends on this machine's paths. The nodes check the rest."""
        problems = []
        for loaded in tasks:
            task = loaded.task
            try:
                if task.path not in self._sinks:
                    self._sinks[task.path] = open_sinks(task.sinks)
                if loaded.gate:
                    loaded.gate.check_standing()
            except (SinkError, SandboxError) as error:
                problems.append(str(error))
        raise_problems(problems)

    async def _bundle_of(self, loaded: LoadedTask) -> TaskBundle:
        def pack() -> TaskBundle:
            bundle = self._packer.pack(loaded.task, loaded.gate)
            loaded.inputs.check()
            return bundle

        if loaded not in self._bundles:
            self._bundles[loaded] = asyncio.ensure_future(in_thread(pack))
        return await asyncio.shield(self._bundles[loaded])

    async def _receive(
        self,
        stream: Any,
        nodes: list[Node],
        receiver: EvidenceReceiver,
        on_alarm: Callable[[Event], None],
    ) -> str | None:
        """Narrows `nodes` to the one that took the trial."""
        problem = None
        async for reference in stream:
            event: worker.NodeEvent = await reference
            if not (isinstance(event, dict) and isinstance(event.get("data"), bytes)):
                raise EvidenceError(_NOT_EVIDENCE)
            kind, data = event.get("type"), event["data"]
            if kind == "node" and (named := [each for each in nodes if each.id.encode() == data]):
                nodes[:] = named
                named[0].trials += 1
                receiver.begin(named[0].name, self._keep_key(named[0]))
            elif kind == "log":
                for alarm in receiver.add_to_log(data):
                    on_alarm(alarm)
            elif kind == "archive":
                receiver.add_to_archive(data)
            elif kind == "problem":
                problem = data.decode(errors="replace")
            else:
                raise EvidenceError(_NOT_EVIDENCE)
        await in_thread(receiver.finish)
        return problem

    def _keep_key(self, node: Node) -> str:
        key: Any = load_pem_public_key(node.key)
        path = self._folder / KEYS_NAME / f"{fingerprint(key)}.pem"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, node.key, mode=0o644)
        return path.stem


async def _follow(
    stream: Any, receiving: asyncio.Task[str | None], nodes: list[Node]
) -> str | None:
    """Wait for the attempt, and cancel it if its node is lost or the wait is cancelled."""
    try:
        while not (await asyncio.wait([receiving], timeout=_POLL_SECONDS_FOR_LOSS))[0]:
            # Ray would keep it waiting for ever.
            if all(each.is_lost for each in nodes):
                raise NodeLost("Its node was lost.")
        return receiving.result()
    except BaseException:
        ray.cancel(stream)
        if not all(each.is_lost for each in nodes):
            # Until the node has ended the sandbox.
            await asyncio.wait([receiving], timeout=_SECONDS_TO_STOP)
        receiving.cancel()
        with suppress(asyncio.CancelledError, RayError, EvidenceError, OSError):
            await receiving
        raise
