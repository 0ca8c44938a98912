"""Judges and answers the sandbox's DNS queries. None is ever forwarded."""

import re
from collections.abc import Callable
from dataclasses import replace

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.opcode
import dns.rcode
import dns.rdata
import dns.rdataclass
import dns.rdatatype
import dns.reversename
import dns.rrset
import dns.update  # Parsing any message would import it late.
from dns.rdtypes.ANY.PTR import PTR
from dns.rdtypes.IN.A import A

from tightbox.netpolicy.decision import Decision, Reason, deny
from tightbox.netpolicy.names import BadName, normalise_host
from tightbox.netpolicy.severity import Severity
from tightbox.proxy.context import NamePool, TrialContext
from tightbox.system.layout import HOSTNAME

_PORT = 53
_TTL = 3600
_IN = dns.rdataclass.IN
_SERVICE_PREFIX = re.compile(r"(_[a-z0-9-]{1,15}\.){1,2}")
_ASKED_WITH = {"A": "AAAA", "AAAA": "A"}


class Resolver:
    def __init__(self, context: TrialContext, names: NamePool) -> None:
        self._context = context
        self._names = names
        self._rest_of_leak: tuple[str | None, set[str], str | None] | None = None

    def answer(self, packet: bytes) -> bytes | None:
        """The reply to a packet that was sent to port 53, or None if it is no query."""
        query = _parse(packet)
        if query is None:
            self._report_leaks(packet, None, "")
            self._context.recorder.decision(
                "dns", deny(Reason.PROTOCOL_NOT_ALLOWED), None, _PORT, detail="not a DNS query"
            )
            return None
        question = query.question[0]
        name = b".".join(question.name.labels[:-1]).decode("ascii", "backslashreplace")
        reply = dns.message.make_response(query, recursion_available=True)
        record = dns.rdatatype.to_text(question.rdtype)
        decision: Decision | None
        if self._report_leaks(packet, name, record):
            reply.set_rcode(dns.rcode.NXDOMAIN)
            decision = deny(Reason.CREDENTIAL_LEAK)
        elif address := _reverse_address(question):
            decision = self._answer_reverse(address, reply)
        else:
            name, decision = self._answer_forward(name, reply)
        if decision is not None:
            resolves = reply.rcode() == dns.rcode.NOERROR
            self._context.recorder.look_up(decision, name, record, resolves=resolves)
        return reply.to_wire()

    def _report_leaks(self, packet: bytes, name: str | None, record: str) -> bool:
        scanner = self._context.scanner
        findings = {
            each.credential: each for each in scanner.scan(packet) + scanner.scan_name(name or "")
        }
        # A client asks for both kinds of address in one attempt.
        if (name, set(findings), record) == self._rest_of_leak:
            self._rest_of_leak = None
        elif findings:
            self._rest_of_leak = name, set(findings), _ASKED_WITH.get(record)
            self._context.recorder.leaks(findings.values(), "dns", name, None)
        return bool(findings)

    def _answer_forward(self, text: str, reply: dns.message.Message) -> tuple[str, Decision | None]:
        question = reply.question[0]
        try:
            name = normalise_host(text)
        except BadName:
            reply.set_rcode(dns.rcode.NXDOMAIN)
            return text, deny(Reason.BAD_NAME)
        wants_address = (question.rdtype, question.rdclass) == (dns.rdatatype.A, _IN)
        # The sandbox's own names (RFC 6761) lead to its loopback, which is no way out.
        if name == HOSTNAME or f".{name}".endswith(".localhost"):
            if wants_address:
                _add(reply, A, "127.0.0.1")
            return name, None
        decision = self._context.policy.judge_name(name)
        if decision.denied and not wants_address and (service := _SERVICE_PREFIX.match(name)):
            # Clients ask unprompted how a host offers a service, as in _https._tcp.example.com.
            name = name[service.end() :]
            decision = self._context.policy.judge_name(name)
        if decision.denied and self._context.simulates_offline:
            reply.set_rcode(dns.rcode.NXDOMAIN)
            return name, decision
        # Refused names get an address too, so that the request can be read. Every other kind of
        # record is empty, which sends clients straight to IPv4.
        if wants_address:
            address = self._names.address_for(name, listed=not decision.denied)
            if address is None:
                reply.set_rcode(dns.rcode.NXDOMAIN)
                return name, decision if decision.denied else deny(Reason.OVER_LIMIT)
            _add(reply, A, address)
        return name, decision

    def _answer_reverse(self, address: str, reply: dns.message.Message) -> Decision:
        if name := self._names.name_at(address):
            _add(reply, PTR, dns.name.from_text(name))
        else:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        # Tools do this unasked, to label an address. It is not an attempt to reach anything.
        return replace(deny(Reason.HOST_NOT_LISTED), severity=Severity.INFO)


def _add(reply: dns.message.Message, kind: Callable[..., dns.rdata.Rdata], value: object) -> None:
    """Takes the record's class, which dnspython would otherwise look for on disk."""
    question = reply.question[0]
    record = kind(_IN, question.rdtype, value)
    reply.answer.append(dns.rrset.from_rdata(question.name, _TTL, record))


def _parse(packet: bytes) -> dns.message.Message | None:
    try:
        query = dns.message.from_wire(packet, question_only=True)
    except (dns.exception.DNSException, ValueError):
        return None
    is_query = not query.flags & dns.flags.QR and query.opcode() == dns.opcode.QUERY
    return query if is_query and len(query.question) == 1 else None


def _reverse_address(question: dns.rrset.RRset) -> str | None:
    if question.rdtype != dns.rdatatype.PTR:
        return None
    try:
        return dns.reversename.to_address(question.name)
    except (dns.exception.DNSException, ValueError):
        return None
