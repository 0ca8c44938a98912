import asyncio
import os
import socket

import pytest

from tightbox.system.link import Link, link_pair, send_alone


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def test_more_than_a_socket_holds_arrives_in_order_with_its_descriptors():
    got, lost = [], []

    def take(message, fds):
        got.append((message["number"], [os.read(fd, 9) for fd in fds]))
        for fd in fds:
            os.close(fd)

    def holding(number):
        reading, writing = os.pipe()
        os.write(writing, b"%d" % number)
        os.close(writing)
        return reading

    async def run():
        ours, theirs = link_pair()
        sender = Link(ours, take, lambda: lost.append("sender"))
        Link(theirs, take, lambda: lost.append("receiver"))
        for number in range(3000):
            fds = [holding(number)] if number % 100 == 7 else []
            sender.send({"number": number, "text": "x" * 1000}, fds)
        sender.end()
        await until(lambda: lost)

    asyncio.run(run())
    assert got == [(n, [b"%d" % n] if n % 100 == 7 else []) for n in range(3000)]
    assert lost == ["receiver"]


@pytest.mark.parametrize("packet", [b"[]", b"7", b"[{", b"\xff", b"[" * 100_000], ids=len)
def test_a_peer_that_sends_no_messages_is_lost(packet):
    got, lost = [], []

    async def run():
        ours, theirs = link_pair()
        Link(ours, lambda *message: got.append(message), lambda: lost.append(True))
        with socket.socket(fileno=theirs) as peer:
            peer.send(packet)
            peer.send(b"[{}]")
            await until(lambda: lost)

    asyncio.run(run())
    assert (got, lost) == ([], [True])


def test_a_message_has_all_its_descriptors_or_none():
    async def run():
        ours, theirs = link_pair()
        link = Link(ours, lambda _, fds: got.append(fds), lambda: None)
        send_alone(theirs, {}, [theirs] * 40)
        await until(lambda: got)
        link.close()
        os.close(theirs)

    got = []
    asyncio.run(run())
    assert got == [[]]
