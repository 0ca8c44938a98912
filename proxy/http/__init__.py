"""HTTP/1 and HTTP/2 framing, by mitmproxy's protocol layers. The only importer of mitmproxy.

mitmproxy's own driver and flow logic forward a request unless a hook objects. Neither is used. Its
parsers and connection pool are driven from here, and a request goes on only when its `Exchange`
says so. These are private interfaces: tests/proxy holds the contract.
"""
