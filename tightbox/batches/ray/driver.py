"""A batch's driver runs each attempt as one of Ray's tasks.

It joins a cluster that exists, and never starts one.
"""

import asyncio
import logging
import re
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from ray.exceptions import RayError, RayTaskError

from tightbox.audits.admission import Admission
from tightbox.audits.certificates.bindings import read_settings, settings_drift
from tightbox.audits.certificates.certificate import read_certificate
from tightbox.batches.layout import KEYS_NAME
from tightbox.batches.plan import LoadedTask, PlannedTrial, Requirements
from tightbox.batches.ray import worker
from tightbox.batches.ray.download import EvidenceReceiver
from tightbox.batches.ray.nodes import Node, NodeRegistry, Resources, last_line, remote_call
from tightbox.batches.ray.upload import Packer, TaskBundle, obstacles
from tightbox.batches.results import NodeReport
from tightbox.batches.spec import BatchError, NodeLost, raise_problems
from tightbox.evidence.alarms.dispatcher import SECONDS_AT_EXIT, Dispatcher
from tightbox.evidence.alarms.sinks import OpenSink, SinkError, open_sinks
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.files import write_atomically
from tightbox.evidence.keys import fingerprint
from tightbox.evidence.log import Event
from tightbox.evidence.text import printable
from tightbox.netpolicy.errors import quoted
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.errors import SandboxError

_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_NEW_NODE = 60
_SECONDS_TO_STOP = 15
_POLL_SECONDS = 1
_NOT_EVIDENCE = "The node returned something other than evidence."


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
        self._registry: NodeRegistry | None = None
        self._has_connected = False

    @property
    def capacity(self) -> int:
        return self._registry.capacity if self._registry else 1

    @property
    def nodes(self) -> list[NodeReport]:
        return self._registry.reports if self._registry else []

    async def prepare(self, plan: Sequence[PlannedTrial]) -> None:
        raise_problems([problem for each in plan for problem in obstacles(each)])
        tasks = [*dict.fromkeys(each.loaded for each in plan)]
        await in_thread(lambda: self._check_here(tasks))
        self._has_connected = await in_thread(
            lambda: _connect(self._address), undo=lambda is_ours: is_ours and ray.shutdown()
        )
        self._registry = NodeRegistry(tasks, self._bundle_of)
        await self._registry.open()

    async def attempt(
        self, planned: PlannedTrial, folder: Path, on_alarm: Callable[[Event], None]
    ) -> str | None:
        assert self._registry
        task = planned.loaded.task
        receiver = EvidenceReceiver(planned, folder, self._sinks[task.path], self._dispatcher)
        try:
            bundle = await self._bundle_of(planned.loaded)
            nodes = await self._registry.nodes_for(task, _SECONDS_FOR_A_NEW_NODE)
            need = Resources.of(task)
            stream = remote_call(
                worker.run,
                num_cpus=need.cpus,
                memory=need.memory or None,
                label_selector={"ray.io/node-id": f"in({','.join(each.id for each in nodes)})"},
            )(bundle, planned.request)
            receiving = asyncio.create_task(self._receive(stream, nodes, receiver, on_alarm))
            return await _follow(stream, receiving, nodes)
        except RayTaskError as error:
            return f"It failed on its node: {last_line(error)}"
        except RayError as error:
            raise NodeLost(f"Its node or worker was lost ({type(error).__name__}).") from None
        except (EvidenceError, OSError) as error:
            return str(error)
        finally:
            receiver.close()

    async def close(self) -> None:
        if self._registry:
            await self._registry.close()
        for outcome in await in_thread(lambda: self._dispatcher.close(SECONDS_AT_EXIT)):
            if outcome.left:
                line = f"tightbox: {outcome} To send what is left, run: tightbox alarms flush"
                print(printable(line, 4096), file=sys.stderr)
        if self._has_connected:
            await in_thread(ray.shutdown)

    def _check_here(self, tasks: Sequence[LoadedTask]) -> None:
        """The sinks, and what depends on this machine's paths. The nodes check the rest."""
        path, problems = self._requirements.certificate, []
        certificate = path and read_certificate(path, self._requirements.key)
        for task in (each.task for each in tasks):
            if certificate and "foreign" in certificate.predicate:
                raise BatchError(f"{path} certifies a service or a command, and not a task.")
            if certificate:
                record, salt = certificate.predicate["bindings"], certificate.predicate["salt"]
                found = settings_drift(record, task, *read_settings(task, salt))
                problems += [f"{path} does not fit: {each}" for each in found]
            try:
                if task.path not in self._sinks:
                    self._sinks[task.path] = open_sinks(task.alarms, task.path)
                no_supervisor: Any = None
                Admission(task).admit(no_supervisor)
            except (SinkError, SandboxError) as error:
                problems.append(str(error))
        raise_problems(problems)

    async def _bundle_of(self, loaded: LoadedTask) -> TaskBundle:
        def pack() -> TaskBundle:
            bundle = self._packer.pack(loaded.task)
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
        while not (await asyncio.wait([receiving], timeout=_POLL_SECONDS))[0]:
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
