"""Running a batch's trials on Ray: each attempt is one of Ray's tasks, which Ray never retries.

Joining a Ray cluster that exists. None is ever started.
"""

from __future__ import annotations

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
from tightbox.audits.certificates import drift
from tightbox.audits.certificates.bindings import read_settings
from tightbox.audits.certificates.certificate import read_certificate
from tightbox.batches.plan import Planned, Setting, Terms
from tightbox.batches.ray import worker
from tightbox.batches.ray.download import Arrival
from tightbox.batches.ray.nodes import Need, Node, Roster, last_line
from tightbox.batches.ray.upload import Packer, Shipment, obstacles
from tightbox.batches.results import NodeReport
from tightbox.batches.spec import KEYS_NAME, BatchError, NodeLost, refuse
from tightbox.evidence.alarms.dispatcher import SECONDS_AT_EXIT, Dispatcher
from tightbox.evidence.alarms.errors import SinkError
from tightbox.evidence.alarms.sender import OpenSink, open_sinks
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
_SECONDS_BETWEEN_LOOKS = 1


def connect(address: str) -> bool:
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
    def __init__(self, address: str, folder: Path, terms: Terms) -> None:
        self._address = address
        self._folder = folder
        self._terms = terms
        self._packer = Packer(terms, ray.put)
        self._shipments: dict[Setting, asyncio.Future[Shipment]] = {}
        self._outlets: dict[Path, list[OpenSink]] = {}
        self._dispatcher = Dispatcher()
        self._roster: Roster | None = None
        self._has_connected = False
        self._run: Any = ray.remote(worker.run)

    @property
    def room(self) -> int:
        return self._roster.room if self._roster else 1

    @property
    def nodes(self) -> list[NodeReport]:
        return self._roster.reports if self._roster else []

    async def prepare(self, plan: Sequence[Planned]) -> None:
        refuse([problem for each in plan for problem in obstacles(each)])
        settings = [*dict.fromkeys(each.setting for each in plan)]
        await in_thread(lambda: self._check_here(settings))
        self._has_connected = await in_thread(
            lambda: connect(self._address), undo=lambda is_ours: is_ours and ray.shutdown()
        )
        self._roster = Roster(settings, self._ship)
        await self._roster.open()

    async def attempt(
        self, planned: Planned, folder: Path, on_alarm: Callable[[Event], None]
    ) -> str | None:
        assert self._roster
        task = planned.setting.task
        arrival = Arrival(planned, folder, self._outlets[task.path], self._dispatcher)
        try:
            shipment = await self._ship(planned.setting)
            nodes, need = await self._roster.nodes_for(task, _SECONDS_FOR_A_NEW_NODE), Need.of(task)
            stream = self._run.options(
                num_cpus=need.cpus,
                memory=need.memory or None,
                max_retries=0,
                label_selector={"ray.io/node-id": f"in({','.join(each.id for each in nodes)})"},
            ).remote(shipment, planned.order)
            return await _follow(stream, self._receive(stream, nodes, arrival, on_alarm), nodes)
        except RayTaskError as error:
            return f"It failed on its node: {last_line(error)}"
        except RayError as error:
            raise NodeLost(f"Its node or worker was lost ({type(error).__name__}).") from None
        except (EvidenceError, OSError) as error:
            return str(error)
        finally:
            arrival.close()

    async def close(self) -> None:
        if self._roster:
            await self._roster.close()
        for outcome in await in_thread(lambda: self._dispatcher.close(SECONDS_AT_EXIT)):
            if outcome.left:
                line = f"tightbox: {outcome} To send what is left, run: tightbox alarms flush"
                print(printable(line, 4096), file=sys.stderr)
        if self._has_connected:
            await in_thread(ray.shutdown)

    def _check_here(self, settings: Sequence[Setting]) -> None:
        """The sinks, and what depends on this machine's paths. The nodes check the rest."""
        terms, problems = self._terms, []
        certificate = terms.certificate and read_certificate(terms.certificate, terms.key)
        for task in (each.task for each in settings):
            if certificate and "foreign" in certificate.predicate:
                refuse([f"{terms.certificate} certifies a service or a command, and not a task."])
            if certificate:
                record, salt = certificate.predicate["bindings"], certificate.predicate["salt"]
                found = drift.settings_drift(record, task, *read_settings(task, salt))
                problems += [f"{terms.certificate} does not fit: {each}" for each in found]
            try:
                if task.path not in self._outlets:
                    self._outlets[task.path] = open_sinks(task.alarms, task.path)
                no_supervisor: Any = None
                Admission(task).admit(no_supervisor)
            except (SinkError, SandboxError) as error:
                problems.append(str(error))
        refuse(problems)

    async def _ship(self, setting: Setting) -> Shipment:
        def pack() -> Shipment:
            shipment = self._packer.pack(setting.task)
            setting.contents.check()
            return shipment

        if setting not in self._shipments:
            self._shipments[setting] = asyncio.ensure_future(in_thread(pack))
        return await asyncio.shield(self._shipments[setting])

    async def _receive(
        self, stream: Any, nodes: list[Node], arrival: Arrival, on_alarm: Callable[[Event], None]
    ) -> str | None:
        """Narrows `nodes` to the one that took the trial."""
        problem = None
        async for reference in stream:
            match await reference:
                case ("node", bytes(id)) if named := [n for n in nodes if n.id.encode() == id]:
                    nodes[:] = named
                    named[0].trials += 1
                    arrival.begin(named[0].name, self._keep_key(named[0]))
                case ("log", bytes(piece)):
                    for alarm in arrival.add_to_log(piece):
                        on_alarm(alarm)
                case ("archive", bytes(piece)):
                    arrival.add_to_archive(piece)
                case ("problem", bytes(text)):
                    problem = text.decode(errors="replace")
                case _:
                    raise EvidenceError("The node returned something other than evidence.")
        await in_thread(arrival.finish)
        return problem

    def _keep_key(self, node: Node) -> str:
        key: Any = load_pem_public_key(node.key)
        path = self._folder / KEYS_NAME / f"{fingerprint(key)}.pem"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, node.key, mode=0o644)
        return path.stem


async def _follow(stream: Any, receive: Any, nodes: list[Node]) -> str | None:
    receiving: asyncio.Task[str | None] = asyncio.create_task(receive)
    try:
        while not (await asyncio.wait([receiving], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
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
