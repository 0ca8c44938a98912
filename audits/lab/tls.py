"""TLS for the lab's servers, by the standard library: not the code that they are witnesses to."""

import functools
import ssl
from collections.abc import Callable

from tightbox.proxy.ca import Authority
from tightbox.system.syscalls import memfd_create


def server_context(certificate_and_key: bytes, protocols: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(protocols)
    # The ssl module loads keys only by path.
    with open(memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(certificate_and_key)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class AnyHost:
    """Lets a server be whichever host it is asked for, with certificates from one authority."""

    def __init__(self, authority: Authority, protocols: tuple[str, ...]) -> None:
        self._context_for = functools.lru_cache(maxsize=128)(
            lambda host: server_context(authority.issue(host), protocols)
        )

    def context(self, choose_host: Callable[[str | None], str]) -> ssl.SSLContext:
        """A context that asks `choose_host` which host to be, given the client's server name."""

        def switch(end: ssl.SSLSocket | ssl.SSLObject, server_name: str | None, _: object) -> None:
            end.context = self._context_for(choose_host(server_name))

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0
        context.sni_callback = switch
        return context
