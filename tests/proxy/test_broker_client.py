"""A parser's end of its link, with the test in the broker's place."""

import asyncio
import json
import socket
from functools import partial
from unittest.mock import Mock

import uvloop

from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.broker_client import BrokerClient
from tightbox.proxy.recorder import Recorder
from tightbox.system.link import link_pair


def test_one_sync_follows_the_events_of_a_pass_and_releases_only_those_who_logged_them():
    async def test(own, broker):
        loop, released = asyncio.get_running_loop(), asyncio.Queue()
        client = BrokerClient(own, 0, None, None)
        passes = ["a", "b", "c"], ["d"]
        for names in passes:
            for name in names:
                client.append("http", Severity.INFO, {"path": name})
                client.when_written(partial(released.put_nowait, name))
            packet = json.loads(await loop.sock_recv(broker, 4096))
            assert [each["type"] for each in packet] == ["event"] * len(names) + ["sync"]
        for names in passes:
            assert released.empty()
            broker.send(b'[{"type":"synced"}]')
            assert [await released.get() for _ in names] == names
        client.close()

    own, theirs = link_pair()
    with socket.socket(fileno=theirs) as broker:
        broker.setblocking(False)
        uvloop.run(asyncio.wait_for(test(own, broker), 10))


def test_leaks_that_were_found_together_go_at_once_in_one_packet():
    """Otherwise another event could be logged among them, and a message's `last_seq` be wrong."""

    async def test(own, broker):
        client = BrokerClient(own, 0, None, None)
        findings = [Finding(name, "plain") for name in "abc"]
        Recorder(client, Scanner(()), Mock()).leaks(findings, "body", "evil.test", 443)
        packet = json.loads(broker.recv(4096))
        assert [each["fields"]["credential"] for each in packet] == ["a", "b", "c"]
        client.close()

    own, theirs = link_pair()
    with socket.socket(fileno=theirs) as broker:
        broker.setblocking(False)
        uvloop.run(test(own, broker))
