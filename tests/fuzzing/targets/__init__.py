"""One module for each parser. Each has:

- `seeds()`: the first inputs, the same on every run;
- `check(data)`: raises if a property fails. It may write in the working folder, and nowhere else;
- `WORDS`: what the parser looks for, and random bytes would seldom spell.
"""

# The code whose branches guide each target. Instrumenting more would slow every start.
GUIDES = {
    "task": (
        "netpolicy.taskfile",
        "netpolicy.text",
        "netpolicy.mocks.har",
        "netpolicy.mocks.replay",
    ),
    "names": ("netpolicy.names", "netpolicy.urls", "netpolicy.sinks", "netpolicy.addresses"),
    "paths": ("netpolicy.paths", "netpolicy.presets"),
    "scanner": ("netpolicy.scanner",),
    "http1": ("proxy.http",),
    "http2": ("proxy.http",),
    "packets": ("system.netlink",),
    "websocket": ("proxy.websocket",),
    "dns": ("proxy.dns",),
    "log": ("evidence",),
    "certificate": ("evidence.keys", "audits.certificates.certificate"),
}
