"""The parts of mitmproxy that its HTTP layers import, and that the engine has no use for.

They bring QUIC, pyOpenSSL and a YAML parser, and would double the wait for the first request. Only
a worker leaves them out, since another program may want the whole of mitmproxy.
"""

import sys
from types import ModuleType

_UNUSED = (
    "certs",
    "options",
    "proxy.layers.dns",
    "proxy.layers.http._hooks",
    "proxy.layers.http._http3",
    "proxy.layers.http._upstream_proxy",
    "proxy.layers.modes",
    "proxy.layers.quic",
    "proxy.layers.tcp",
    "proxy.layers.tls",
    "proxy.layers.udp",
    "proxy.layers.websocket",
)


class _Absent:
    """Serves in annotations and `isinstance`. To make one fails, which closes the network."""

    def __init__(self, *_: object, **__: object) -> None:
        raise RuntimeError("this part of mitmproxy was left out")


class _LeftOut(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent


def leave_out() -> None:
    """Before mitmproxy is first imported."""
    for name in (f"mitmproxy.{each}" for each in _UNUSED):
        sys.modules.setdefault(name, _LeftOut(name))
    from mitmproxy.http import MessageData

    # Assertions on the Python types of its own fields, as slow as parsing. `-O` drops them too.
    MessageData.__post_init__ = lambda _: None  # type: ignore[method-assign]
