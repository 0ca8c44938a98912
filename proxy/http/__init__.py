"""Carries HTTP between a sandbox and its servers.

An *endpoint* is the proxy's end of one connection. It turns bytes into the events of `events.py`
and back, and does no I/O: `http1.py` with llhttp, and `http2.py` with mitmproxy's layers. A
`Stream` carries one request between two endpoints, and the `Driver` does the I/O under them all.
"""
