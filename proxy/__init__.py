"""The proxy, which runs outside every sandbox: confined parsers, and the `broker` that serves them.

A request goes from `listeners` to `accept` and `gate`, where `Policy.judge` decides it, and then
to `upstream`. The package `http` only frames it.
"""
