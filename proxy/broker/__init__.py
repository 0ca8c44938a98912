"""The broker: the one process of the proxy that has the host's network and the trials' logs.

It reads no traffic. It trusts the supervisor, and treats each parser as possibly taken over.
"""
