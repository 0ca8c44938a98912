"""The driver tracks which of a cluster's nodes may run which task. A node starts with none."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import ray
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tightbox.audits.statement import counted
from tightbox.batches.plan import LoadedTask
from tightbox.batches.ray import worker
from tightbox.batches.ray.upload import TaskBundle
from tightbox.batches.results import NodeReport
from tightbox.batches.spec import raise_problems
from tightbox.evidence.keys import public_pem
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.spec import size_text
from tightbox.version import __version__

_POLL_SECONDS = 0.5
_SECONDS_TO_CHECK = 600
_MAX_PROBLEM = 2000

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
    is_lost: bool = False
    trials: int = 0
    checking: asyncio.Task[None] | None = None


class NodeRegistry:
    """Watches the cluster, and runs each task's pre-flight on each node that joins."""

    def __init__(
        self, tasks: Sequence[LoadedTask], bundle_of: Callable[[LoadedTask], Awaitable[TaskBundle]]
    ) -> None:
        # A task's first workspace stands for the others.
        self._tasks = {each.task.path: each for each in reversed(tasks)}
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

    async def open(self) -> None:
        """Raises `BatchError` unless each task has a node."""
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
            try:
                await self._poll()
            except RayError:
                # Ray's head may come back. If it does not, Ray ends this process.
                continue

    async def _poll(self) -> None:
        for listed in await in_thread(ray.nodes):
            id, resources = listed["NodeID"], listed["Resources"]
            if id in self._nodes:
                self._nodes[id].is_lost = not listed["Alive"]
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
                    problem = f"Its pre-flight failed: {last_line(error)}"
                if problem:
                    node.problems[path] = problem[:_MAX_PROBLEM]
                else:
                    node.passed.add(path)

    async def _problem_of(self, node: Node, loaded: LoadedTask) -> str | None:
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        if not node.key:
            call = remote_call(_node_version, num_cpus=0, scheduling_strategy=there)
            if (found := await _reply(call(), _SECONDS_TO_CHECK)) != __version__:
                return f"It has tightbox {found}, and the driver has {__version__}."
        seconds = _SECONDS_TO_CHECK + (loaded.task.setup.time_limit if loaded.task.setup else 0)
        check = remote_call(worker.check, num_cpus=0, scheduling_strategy=there)
        pem, problems = await _reply(check(await self._bundle_of(loaded)), seconds)
        if problems:
            return f"{loaded.task.name}: {' '.join(problems)}"
        if not isinstance(key := load_pem_public_key(pem), Ed25519PublicKey):
            return "Its key is not an Ed25519 key."
        node.key = node.key or public_pem(key)
        return None


def remote_call[**P, T](function: Callable[P, T], **options: object) -> Callable[P, Awaitable[T]]:
    """`function` as one of Ray's tasks, which Ray never retries."""
    call: Callable[P, Awaitable[T]] = _remote(function).options(max_retries=0, **options).remote
    return call


async def _reply[T](reference: Awaitable[T], seconds: float) -> T:
    try:
        return await asyncio.wait_for(reference, seconds)
    except (TimeoutError, asyncio.CancelledError):
        ray.cancel(reference)
        raise


def last_line(error: BaseException) -> str:
    """Ray puts a traceback before a remote error."""
    cause = getattr(error, "cause", error)
    return f"{type(cause).__name__}: {str(cause).strip().rpartition('\n')[2]}"


def _version_call() -> Callable[[], str]:
    # A nested function travels by value, so it works whatever the node has installed.
    def version() -> str:
        return str(__import__("tightbox").__version__)

    return version


_node_version = _version_call()
