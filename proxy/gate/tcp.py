"""The gate of a connection under a `protocol: tcp` rule. Its bytes are counted, but not read."""

import socket
from dataclasses import replace

from tightbox.netpolicy.decision import Decision
from tightbox.proxy.approvals import Subject
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.machine import Gate, Permit


class TcpPermit(Permit):
    async def connect(self) -> socket.socket | str:
        """A connection to the server, or else the problem."""
        connected: list[socket.socket] = []

        async def keep(sock: socket.socket, _: object) -> None:
            connected.append(sock)

        return await self._dial(keep, None, tunnel=True) or connected[0]

    def spend(self, size: int) -> bool:
        """Charge for bytes that are about to be sent. Returns whether they may be."""
        if self.is_valid:
            self._gate.charge(size)
        if self.is_valid:
            self._gate.request_bytes += size
        return self.is_valid


class TcpGate(Gate[TcpPermit]):
    def __init__(self, connection: ClientConnection) -> None:
        size = len(connection.host)
        super().__init__(connection.context, connection.upstream, connection.decision, size)
        self._connection = connection
        self._outbound_event: int | None = None
        connection.is_recorded = True
        connection.open_exchanges.add(self)

    def _judge(self) -> Decision:
        decision = self._context.policy.judge_connection(
            self._connection.host, self._connection.port
        )
        # An approval lasts as long as its connection, which is cut if a rule starts to ask.
        return replace(decision, asks=self.decision.asks)

    def _subject(self) -> Subject:
        return Subject(self._connection.host, self._connection.port)

    def _make_permit(self) -> TcpPermit:
        return TcpPermit(self)

    def _wind_up(self) -> None:
        self._connection.open_exchanges.remove(self)

    def _record(self) -> None:
        connection, decision = self._connection, self.decision
        if decision.denied:
            connection.record(decision, None)
            return
        fields = {"inspected": False, **self._upstream.caveats}
        self._outbound_event = self._context.recorder.outbound(
            "tcp", decision, connection.host, connection.port, **fields
        )

    def _record_end(self, problem: str | None) -> None:
        if self._outbound_event is not None:
            self._connection.record_end(self, self._outbound_event, problem)
