"""The gate, which everything passes on its way out of a trial.

`machine` holds the order of the steps, and the permit that ends them. `exchange` fills in the steps
for an HTTP request, with `scan`, and `tcp` for a connection under a tcp rule. The adapters above,
`proxy.http` and `proxy.relay`, carry bytes and decide nothing.
"""
