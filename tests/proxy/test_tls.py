"""Handshakes in memory, between the proxy's ends and the standard library's."""

import asyncio
import os
import ssl
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from unittest.mock import AsyncMock, MagicMock

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tightbox.audits.lab.tls import server_context
from tightbox.proxy import tls
from tightbox.proxy.ca import Authority
from tightbox.proxy.tls import HTTP1, Interceptor, TlsError, UntrustedCertificate, Verifier
from tightbox.proxy.upstream_tls import UpstreamTls

OLD, NEW = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3
HOST = "api.shop.test"


class Peer:
    """With a `name` it is a client."""

    def __init__(self, context, name=None, session=None):
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.end = context.wrap_bio(self.incoming, self.outgoing, not name, name, session)

    def meet(self, ours):
        """Shake hands, and pass on any tickets."""
        is_over = False
        for _ in range(4):
            with suppress(ssl.SSLWantReadError):
                self.end.read(1)
            ours.feed(self.outgoing.read())
            is_over = is_over or ours.handshake()
            assert not is_over or ours.decrypt() == b""
            self.incoming.write(ours.output())
        assert is_over and not ours.has_ended
        return self


def client_of(version):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = version
    return context


@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_client_that_resumes_is_judged_by_the_name_that_it_sends_now(version):
    interceptor, context, judged = Interceptor(Authority.create()), client_of(version), []

    def accept():
        return interceptor.session(lambda name: judged.append(name) or name)

    first = Peer(context, "allowed.test").meet(accept())
    second = Peer(context, "evil.test", first.end.session).meet(accept())
    assert list(dict.fromkeys(judged)) == ["allowed.test", "evil.test"]
    assert second.end.session_reused == (version == NEW)


@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_certificate_counts_as_shown_only_if_it_was_sent(version):
    interceptor, context = Interceptor(Authority.create()), client_of(version)
    first = Peer(context, HOST).meet(full := interceptor.session(str))
    Peer(context, HOST, first.end.session).meet(later := interceptor.session(str))
    assert (full.has_shown_certificate, later.has_shown_certificate) == (True, version == OLD)


def test_a_client_that_opens_with_a_slow_group_is_asked_again_and_judged_again():
    authority, judged = Authority.create(), []
    ours = Interceptor(authority).session(lambda name: judged.append(name) or name)
    client = tls.UpstreamSession(tls._new_context(b"P-384:X25519"), HOST, 443, (HTTP1,))
    shown = []
    for _ in range(2):
        client.handshake()
        ours.feed(client.output())
        ours.handshake()
        client.feed(ours.output())
        shown.append(ours.has_shown_certificate)
    assert (shown, judged, client.handshake()) == ([False, True], [HOST] * 2, True)


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("group", ["X25519", "prime256v1", "secp384r1", "secp521r1"])
def test_a_server_may_insist_on_any_common_group(group, version):
    context = serving(GOOD)
    context.maximum_version = version
    context.set_ecdh_curve(group)
    Peer(context).meet(Verifier(pem(ROOT).decode()).session(HOST, 443, (HTTP1,)))


def test_one_trials_ticket_is_worth_nothing_in_another():
    authority, context = Authority.create(), client_of(NEW)
    first = Peer(context, HOST).meet(Interceptor(authority).session(str))
    second = Peer(context, HOST, first.end.session).meet(Interceptor(authority).session(str))
    assert first.end.session.has_ticket and not second.end.session_reused


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("resumes", [False, True])
def test_an_error_in_judging_the_name_is_raised_and_ends_the_handshake(version, resumes, capfd):
    interceptor, context = Interceptor(Authority.create()), client_of(version)
    first = Peer(context, HOST).meet(interceptor.session(str))
    ours = interceptor.session(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Peer(context, HOST, first.end.session if resumes else None).meet(ours)
    alert = ours.output()
    assert (alert[0], len(alert)) == (21, 7)
    with pytest.raises(ZeroDivisionError):
        ours.handshake()
    assert capfd.readouterr().err == ""


def test_a_name_that_cannot_be_decoded_fails_the_handshake_and_is_not_printed(capfd):
    client, ours = Peer(client_of(NEW), HOST), Interceptor(Authority.create()).session(str)
    with suppress(ssl.SSLWantReadError):
        client.end.do_handshake()
    ours.feed(client.outgoing.read().replace(b"shop", b"sh\xff\xfe"))
    with pytest.raises(TlsError, match="BAD_SERVER_NAME"):
        ours.handshake()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("size", [1, 16383, 16384, 16385, 32768, 1_100_000])
@pytest.mark.parametrize("step", [7001, 2**30])
def test_data_passes_whole_in_any_pieces_and_a_goodbye_behind_it_is_noticed(size, step):
    ours, data = Interceptor(Authority.create()).session(str), os.urandom(size)
    client = Peer(client_of(NEW), HOST).meet(ours)
    ours.encrypt(data)
    client.incoming.write(ours.output())
    assert b"".join(client.end.read(size) for _ in range(0, size, 16384)) == data
    client.end.write(data)
    with suppress(ssl.SSLWantReadError):
        client.end.unwrap()
    received = b""
    while piece := client.outgoing.read(step):
        assert not ours.has_ended
        ours.feed(piece)
        received += ours.decrypt()
    assert (received, ours.has_ended, ours.error) == (data, True, None)


def certificate(name, issuer=None, *extensions, days=(-1, 1), key=None):
    """With its key."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    signer, signing_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    dates = (datetime.now(UTC) + timedelta(days=each) for each in days)
    serial = x509.random_serial_number()
    draft = x509.CertificateBuilder(signer, subject, key.public_key(), serial, *dates)
    for extension in extensions:
        draft = draft.add_extension(extension, critical=False)
    return draft.sign(signing_key, hashes.SHA256()), key


def pem(*chain):
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each, _ in chain)


def serving(*chain):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = chain[0][1].private_bytes(*form, serialization.NoEncryption())
    return server_context(pem(*chain) + key, (HTTP1,))


def named(name):
    return x509.SubjectAlternativeName([x509.DNSName(name)])


def at(address):
    return x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])


IS_CA = x509.BasicConstraints(ca=True, path_length=None)
FOR_CLIENTS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
ELSEWHERE = x509.NameConstraints([x509.DNSName("other.test")], None)
ROOT = certificate("root", None, IS_CA)
MIDDLE = certificate("middle", ROOT, IS_CA)
WEAK = certificate("weak", None, IS_CA, key=rsa.generate_private_key(65537, 1024))
GOOD = certificate("leaf", ROOT, named(HOST))


def leaf(*extensions, name="leaf", **options):
    return [certificate(name, ROOT, *extensions, **options)]


def below(issuer):
    return [certificate("leaf", issuer, named(HOST)), issuer]


# The host, the server's chain, the task's CA, and words of the refusal.
CHAINS = {
    "good": (HOST, [GOOD], ROOT, None),
    "wildcard": (HOST, leaf(named("*.shop.test")), ROOT, None),
    "underscore": ("a_b.shop.test", leaf(named("a_b.shop.test")), ROOT, None),
    "hyphen": ("a-.shop.test", leaf(named("*.shop.test")), ROOT, None),
    "hyphen, by name": ("a.-b.test", leaf(named("A.-B.test")), ROOT, None),
    "hyphen, by common name": ("a-.shop.test", leaf(name="a-.shop.test"), ROOT, None),
    "one letter": ("a", leaf(named("a")), ROOT, None),
    "one label": ("db", leaf(named("db")), ROOT, None),
    "common name": (HOST, leaf(name=HOST), ROOT, None),
    "intermediate": (HOST, below(MIDDLE), ROOT, None),
    "partial chain": (HOST, below(MIDDLE), MIDDLE, None),
    "ipv4": ("192.0.2.1", leaf(at("192.0.2.1")), ROOT, None),
    "ipv6": ("2001:db8::1", leaf(at("2001:db8::1")), ROOT, None),
    "other name": (HOST, leaf(named("other.test"), name=HOST), ROOT, "Hostname mismatch"),
    "trimmed": ("a-.shop.test", leaf(named("a.shop.test")), ROOT, "Hostname mismatch"),
    "hyphen, other name": ("a-.test", leaf(named("b.test"), name="a-.test"), ROOT, "mismatch"),
    "hyphen, wide wildcard": ("a-.test", leaf(named("*.test")), ROOT, "mismatch"),
    "hyphen, deep wildcard": ("a.b-.shop.test", leaf(named("*.shop.test")), ROOT, "mismatch"),
    "hyphen, unknown": ("a-.test", leaf(named("a-.test")), None, "issuer"),
    "deep wildcard": (f"a.{HOST}", leaf(named("*.shop.test")), ROOT, "Hostname mismatch"),
    "partial wildcard": (HOST, leaf(named("a*.shop.test")), ROOT, "Hostname mismatch"),
    "other address": ("192.0.2.1", leaf(at("192.0.2.2")), ROOT, "IP address mismatch"),
    "address as name": ("192.0.2.1", leaf(named("192.0.2.1")), ROOT, "IP address mismatch"),
    "expired": (HOST, leaf(named(HOST), days=(-2, -1)), ROOT, "expired"),
    "early": (HOST, leaf(named(HOST), days=(1, 2)), ROOT, "not yet valid"),
    "purpose": (HOST, leaf(named(HOST), FOR_CLIENTS), ROOT, "purpose"),
    "unknown": (HOST, [GOOD], None, "issuer"),
    "forged": (HOST, [GOOD], certificate("root", None, IS_CA), "signature"),
    "self-signed": (HOST, [certificate("leaf", None, named(HOST))], ROOT, "self-signed"),
    "signed by a leaf": (HOST, below(certificate("site", ROOT)), ROOT, "invalid CA"),
    "constrained": (HOST, below(certificate("ca", ROOT, IS_CA, ELSEWHERE)), ROOT, "subtree"),
    "weak": (HOST, below(WEAK)[:1], WEAK, "too weak"),
}


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("case", CHAINS)
def test_a_server_is_verified(case, version):
    host, chain, trusted, refusal = CHAINS[case]
    context = serving(*chain)
    context.maximum_version = version
    ours = Verifier(trusted and pem(trusted).decode()).session(host, 443, (HTTP1,))
    if refusal is None:
        Peer(context).meet(ours)
        assert not ours.was_asked_for_certificate
    else:
        with pytest.raises(UntrustedCertificate) as caught:
            Peer(context).meet(ours)
        assert refusal in caught.value.cause


def resumes(verifier, context, host=HOST, port=443):
    ours = verifier.session(host, port, (HTTP1,))
    server = Peer(context).meet(ours)
    verifier.remember(ours)
    ours.release()
    return server.end.session_reused


@pytest.mark.parametrize("version", [OLD, NEW])
def test_an_upstream_session_is_resumed_only_in_its_trial_at_its_server(version):
    context, trusted = serving(GOOD), pem(ROOT).decode()
    context.maximum_version = version
    verifier = Verifier(trusted)
    assert [resumes(verifier, context) for _ in range(3)] == [False, True, True]
    assert not resumes(verifier, context, port=8443)
    assert not resumes(Verifier(trusted), context)
    with pytest.raises(UntrustedCertificate):
        resumes(verifier, context, host="other.test")


def test_resuming_does_not_put_off_the_next_verification(monkeypatch):
    context, verifier, found = serving(GOOD), Verifier(pem(ROOT).decode()), []
    for now in (0, 200, 400, 600):
        monkeypatch.setattr(tls.time, "monotonic", lambda now=now: now)
        found.append(resumes(verifier, context))
    assert found == [False, True, False, True]


def test_a_ticket_is_not_offered_again_after_a_failure():
    context, verifier = serving(GOOD), Verifier(pem(ROOT).decode())
    resumes(verifier, context)
    upstream = UpstreamTls(
        MagicMock(verifier=verifier, **{"time_slice.wait": AsyncMock()}), HOST, 443
    )
    assert asyncio.run(upstream.secure(None, (HTTP1,))).offered
    upstream.diagnose(ConnectionResetError())
    assert [resumes(verifier, context) for _ in range(2)] == [False, True]


def test_a_server_that_asks_for_a_certificate_is_not_resumed():
    context, verifier = serving(GOOD), Verifier(pem(ROOT).decode())
    context.verify_mode = ssl.CERT_OPTIONAL
    assert [resumes(verifier, context) for _ in range(2)] == [False, False]


BOTH_SIDES = """
import sys
from tightbox.proxy import tls

def refuse(event, arguments):
    assert event not in ("open", "import"), arguments

dumped = sys.stdin.buffer.read()
sys.addaudithook(refuse)
authority = tls.Authority.load(dumped)
for host in ("shop.test", "a-.shop.test", "192.0.2.1"):
    server = tls.Interceptor(authority).session(lambda _: host)
    client = tls.Verifier(authority.certificate_pem).session(host, 443, (tls.HTTP2,))
    for one, other in [(client, server), (server, client)] * 2:
        is_over = one.handshake()
        other.feed(one.output())
    print(is_over, client.get_alpn_proto_negotiated())
"""


def test_the_first_handshakes_open_no_file_and_import_nothing():
    command = [sys.executable, "-c", BOTH_SIDES]
    done = subprocess.run(command, input=Authority.create().dump(), capture_output=True)
    assert done.stdout == b"True b'h2'\n" * 3, done.stderr.decode()
