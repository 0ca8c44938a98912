"""One transport on the worker's event loop, with a listener that only takes notes."""

import asyncio
import select
import socket
import ssl
from unittest.mock import MagicMock, Mock

import pytest
import uvloop

from tightbox.proxy.ca import Authority
from tightbox.proxy.http.transport import Transport, reset_on_close
from tightbox.proxy.scheduler import Scheduler, TimeSlice
from tightbox.proxy.tls import Interceptor


@pytest.fixture
def ends():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), timeout=10) as peer,
        server.accept()[0] as own,
    ):
        yield own, peer


def test_a_transport_that_is_paused_as_it_opens_reads_nothing_until_resumed(ends):
    own, peer = ends
    listener = Mock(read_size=4096, opened=lambda transport: transport.read(False))

    async def pause_and_resume():
        transport, arrived = (
            Transport(listener, TimeSlice(Scheduler())),
            asyncio.Event(),
        )
        listener.received = lambda *_: arrived.set()
        await transport.attach(own, None)
        peer.sendall(b"a download")
        await asyncio.sleep(0.05)
        was_read = arrived.is_set()
        transport.read(True)
        await asyncio.wait_for(arrived.wait(), 10)
        transport.abort()
        return was_read

    assert not uvloop.run(pause_and_resume())


def test_a_transport_that_is_dropped_with_bytes_still_to_send_does_not_end_in_good_order(ends):
    own, peer = ends

    async def close_and_drop():
        transport = Transport(Mock(), TimeSlice(Scheduler()))
        await transport.attach(own, None)
        transport.write(bytes(32 * 2**20))
        transport.close()
        transport.abort()
        await asyncio.sleep(0)

    uvloop.run(close_and_drop())
    with pytest.raises(ConnectionResetError), peer.makefile("rb") as body:
        body.read()


def test_an_answer_that_came_before_a_write_failed_is_still_read(ends):
    own, peer = ends
    listener = Mock(read_size=4096)

    async def upload():
        transport, lost = Transport(listener, TimeSlice(Scheduler())), asyncio.Event()
        listener.lost = lambda _: lost.set()
        await transport.attach(own, None)
        transport.read(False)
        peer.sendall(b"too large")
        reset_on_close(peer)
        peer.close()
        async with asyncio.timeout(10):
            while not lost.is_set():
                transport.write(b"more")
                await asyncio.sleep(0.01)
        listener.received.assert_called_once_with(transport, b"too large")

    uvloop.run(upload())


def test_tickets_wait_for_data_so_that_a_client_that_only_sends_does_not_reset(ends):
    own, peer = ends
    authority, listener = Authority.create(), Mock(read_size=4096)
    context = ssl.create_default_context(cadata=authority.certificate_pem)

    async def watch():
        transport = Transport(listener, TimeSlice(Scheduler()))
        _, secure = await asyncio.gather(
            transport.attach(own, Interceptor(authority).session(str)),
            asyncio.to_thread(context.wrap_socket, peer, server_hostname="a.test"),
        )
        with secure:
            secure.sendall(b"a request")
            async with asyncio.timeout(10):
                while not listener.received.called:
                    await asyncio.sleep(0.01)
            assert not select.select([secure], [], [], 0)[0]
            transport.write(b"an answer")
            assert await asyncio.to_thread(secure.recv) == b"an answer"
            assert secure.session.has_ticket
        transport.abort()

    uvloop.run(watch())


def test_a_handshake_waits_for_its_trials_turn_and_the_peers_end_does_not_overtake_it(ends):
    own, peer = ends
    hello = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="a.test")
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    peer.sendall(hello.read())
    peer.shutdown(socket.SHUT_WR)

    async def hold_and_release():
        turns, names = asyncio.Queue(), []
        time_slice = MagicMock(has_turn=False, run=turns.put_nowait)
        session = Interceptor(Authority.create()).session(lambda name: names.append(name) or name)
        transport = Transport(Mock(read_size=4096), time_slice)
        attaching = asyncio.create_task(transport.attach(own, session))
        step = await asyncio.wait_for(turns.get(), 10)
        await asyncio.sleep(0.02)
        assert not names and not attaching.done()
        step()
        assert names == ["a.test"]
        with pytest.raises(ConnectionAbortedError):
            await asyncio.wait_for(attaching, 10)

    uvloop.run(hold_and_release())
