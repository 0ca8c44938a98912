"""The proxy, which runs in a worker process outside every sandbox.

A request goes from `listeners` to `accept` and `gate`, where `Policy.judge` decides it, and then
to `upstream`. The package `http` only frames it.
"""
