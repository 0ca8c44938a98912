"""The gateway's resolver. An input is a packet that was sent to port 53."""

import struct
import sys
from ipaddress import ip_address
from unittest.mock import patch

import dns.message

from tests.fuzzing.trial import CANARY, Trials
from tightbox.proxy.context import NamePool
from tightbox.proxy.dns import Resolver

_A, _PTR, _TXT, _AAAA, _HTTPS = 1, 12, 16, 28, 65
_HEADER = 12
_TRIALS = Trials()
WORDS = [
    *(bytes([len(each)]) + each for each in (*CANARY, b"_tcp", b"localhost", b"xn--a", b"::1")),
    *(b"".join(CANARY), b"\xc0\x0c", b"\xc0\0", b"\3a.b", b"\1\\", b"\0\x0c", b"\0\xff", b"\x28"),
]


def _query(name, kind=_A, rest=b""):
    labels = b"".join(bytes([len(each)]) + each for each in name.split(b"."))
    header = struct.pack(">6H", 7, 0x100, 1, 0, 0, bool(rest))
    return header + labels + struct.pack(">xHH", kind, 1) + rest


def seeds():
    canary = b"".join(CANARY)
    names = (b"a.test", b"Other.test", b"_https._tcp.a.test", b"a.localhost", canary + b".a.test")
    return [
        *(_query(name, kind) for name in names for kind in (_A, _AAAA, _TXT, _HTTPS)),
        *(_query(b"%d.0.18.198.in-addr.arpa" % last, _PTR) for last in (1, 9)),
        _query(b"a.test", rest=b"\0" + struct.pack(">HHIHHH", 41, 1232, 0, 44, 10, 40) + canary),
        canary,
    ]


def check(data):
    _TRIALS.run(_check, data)


async def _check(trial, packet):
    context, recorder = trial.context, trial.context.recorder
    names = NamePool(context.synthetic_range)
    names.address_for("known.test", listed=True)
    with (
        patch.object(recorder, "leaks", wraps=recorder.leaks) as leaks,
        patch.object(recorder, "look_up", wraps=recorder.look_up) as look_up,
        patch.object(recorder, "decision", wraps=recorder.decision) as decision,
    ):
        loaded = _loaded()
        answer = Resolver(context, names).answer(packet)
        assert _loaded() == loaded
    assert leaks.called or trial.canary not in packet
    if answer is None:
        assert decision.called
        return

    reply = dns.message.from_wire(answer, question_only=True)
    assert answer[:2] == packet[:2] and answer[2] & 0x80 and not packet[2] & 0x80
    assert reply.question == dns.message.from_wire(packet, question_only=True).question
    assert not leaks.called or reply.rcode() == dns.rcode.NXDOMAIN
    records, *others = struct.unpack(">3H", answer[6:_HEADER])
    assert records <= (reply.rcode() == dns.rcode.NOERROR) and others == [0, 0]
    if records and reply.question[0].rdtype == _A:
        address = ip_address(answer[-4:])
        # An address either leads to the gateway, for a name that was judged, or leads nowhere.
        assert address.is_loopback or names.name_at(str(address)) == look_up.call_args.args[1]
    elif records:
        assert answer.endswith(b"\5known\4test\0")


def _loaded():
    return sum(name.startswith("dns.") for name in sys.modules)
