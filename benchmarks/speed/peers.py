"""nginx as the allowed host, and the proxies that tightbox is compared with in front of it."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tightbox.audits.lab.namespace import ALLOWED, require_lab
from tightbox.audits.lab.witnesses import ResolverWitness
from tightbox.proxy.ca import Authority

HOST = "allowed.test"
PLAIN_PORT, MITMDUMP_PORT, STREAMING_PORT, SQUID_PORT = 8080, 8443, 8444, 8445
STOCK_SQUID_PORT = 8446
STOCK_OPENSSL = ("env", "OPENSSL_CONF=/dev/null")
"""A host's configuration may prefer a slow key exchange, which tightbox's own TLS ignores."""

_NGINX = """
daemon off; master_process off; user root; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; keepalive_requests 1000000; client_max_body_size 0;
    client_body_temp_path {folder}/bodies; proxy_temp_path {folder}/proxy;
    fastcgi_temp_path {folder}/fastcgi; uwsgi_temp_path {folder}/uwsgi;
    scgi_temp_path {folder}/scgi;
    server {{
        listen {address}:443 ssl; listen {address}:{plain};
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
        ssl_protocols TLSv1.3; root {folder}/files; dav_methods PUT;
    }}
}}
"""
_SQUID = """
https_port {address}:{port} accel no-vhost defaultsite={host} tls-cert={folder}/server.pem
cache_peer {host} parent 443 0 originserver no-query no-digest tls tls-cafile={folder}/ca.pem
http_access allow all
cache deny all
access_log stdio:/dev/null
cache_log /dev/null
mime_table /dev/null
icon_directory {folder}
unlinkd_program /bin/true
pid_filename none
pinger_enable off
visible_hostname squid.test
shutdown_lifetime 0 seconds
"""


@contextmanager
def running_peers(folder: Path) -> Iterator[None]:
    """Serves `folder / "files"`. Every certificate is signed by `folder / "ca.pem"`."""
    require_lab()
    authority = Authority.create()
    (folder / "ca.pem").write_text(authority.certificate_pem)
    (folder / "server.pem").write_bytes(authority.issue(HOST))
    place = {"folder": folder, "address": ALLOWED, "host": HOST}
    (folder / "nginx.conf").write_text(_NGINX.format(plain=PLAIN_PORT, **place))
    for name, port in (("squid", SQUID_PORT), ("stock", STOCK_SQUID_PORT)):
        (folder / f"{name}.conf").write_text(_SQUID.format(port=port, **place))
    mitmdump = [
        *(Path(sys.executable).with_name("mitmdump"), "--quiet", "--certs", folder / "server.pem"),
        *("--mode", f"reverse:https://{HOST}", "--listen-host", ALLOWED),
        *("--set", f"ssl_verify_upstream_trusted_ca={folder}/ca.pem"),
        # The lab's addresses look public to it.
        *("--set", "block_global=false"),
        *("--set", f"confdir={folder}/mitmproxy"),
    ]
    servers = {
        443: ["nginx", "-e", "stderr", "-c", folder / "nginx.conf"],
        SQUID_PORT: ["squid", "-N", "-n", "bench", "-f", folder / "squid.conf"],
        STOCK_SQUID_PORT: [*STOCK_OPENSSL, "squid", "-Nn", "stock", "-f", folder / "stock.conf"],
        MITMDUMP_PORT: [*mitmdump, "-p", MITMDUMP_PORT],
        STREAMING_PORT: [*mitmdump, "-p", STREAMING_PORT, "--set", "stream_large_bodies=1m"],
    }
    with ExitStack() as stack:
        stack.enter_context(ResolverWitness(lambda _: [ALLOWED]))
        for port, command in servers.items():
            stack.enter_context(serving(command, port))
        yield


@contextmanager
def serving(command: Sequence[object], port: int) -> Iterator[None]:
    require_lab()
    with subprocess.Popen(list(map(str, command))) as server:
        try:
            _wait_for(server, port)
            yield
        finally:
            server.terminate()


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((ALLOWED, port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"{server.args} did not start")
