"""Handshakes in memory, between a client and the proxy's side of its connections."""

import ssl

import pytest

from tightbox.proxy.ca import Authority
from tightbox.proxy.tls import Interceptor, Session

OLD, NEW = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3


def client_of(version):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = version
    return context


def handshake(client, server):
    for _ in range(3):
        client.handshake()
        server.incoming.write(client.outgoing.read())
        server.handshake()
        client.incoming.write(server.outgoing.read())
    assert client.handshake()


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("accepted_together", [False, True])
def test_a_client_that_resumes_is_judged_by_the_name_that_it_sends_now(version, accepted_together):
    interceptor, context, judged = Interceptor(Authority.create()), client_of(version), []

    def accept():
        return interceptor.session(lambda name: judged.append(name) or name)

    handshake(Session(client_of(NEW), "warm.test"), accept())
    first, second = Session(context, "allowed.test"), Session(context, "evil.test")
    server, waiting = accept(), accept() if accepted_together else None
    handshake(first, server)
    second.end.session = first.end.session
    handshake(second, waiting or accept())
    assert judged == ["warm.test", "allowed.test", "evil.test"]


def test_tls_1_3_connections_in_turn_cost_one_context():
    interceptor, contexts = Interceptor(Authority.create()), []
    for _ in range(2):
        server = interceptor.session(lambda name: name)
        contexts.append(server.end.context)
        handshake(Session(client_of(NEW), "allowed.test"), server)
    assert contexts[0] is contexts[1]
