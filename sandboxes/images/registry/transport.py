"""Sends one pull's requests, to the registry and to wherever the registry points.

A registry may point only to addresses that are no nearer to this host than its own, and never from
HTTPS to HTTP. A login goes only to the origin that it was meant for, and nothing to `production`.
"""

import os
import socket
import ssl
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urljoin

import certifi
import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import ConnectTimeoutError, HTTPError, LocationParseError, SSLError
from urllib3.util import Url, parse_url

from tightbox.netpolicy.addresses import destination_of, is_off_limits, is_public
from tightbox.netpolicy.names import BadName, join_authority, normalise_host
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.images.image import ImageError

CONNECTIONS = 4

_PUBLIC, _PRIVATE, _LOCAL, _OFF_LIMITS = range(4)
_MAX_REDIRECTS = 10
_TIMEOUT = urllib3.Timeout(connect=15, read=60)
_CERTIFICATES = ("~/.config/docker", "~/.config/containers", "/etc/docker", "/etc/containers")


class Transient(ImageError):
    """Another attempt may succeed."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


def nearness(address: str) -> int:
    if is_off_limits(address):
        return _OFF_LIMITS
    if is_public(address):
        return _PUBLIC
    destination = destination_of(address)
    return _LOCAL if destination.is_loopback or destination.is_link_local else _PRIVATE


def is_in(production: Production, host: str) -> bool:
    with suppress(BadName):
        host = normalise_host(host)
    with suppress(ValueError):
        host = str(address := destination_of(host))
        if any(address in block for block in production.ranges):
            return True
    return any(each.matches(host.removesuffix(".")) for each in production.hosts)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return destination_of(host).is_loopback
    return host == "localhost"


class Transport:
    def __init__(self, authority: str, task: Task | None) -> None:
        self.base = f"https://{authority}"
        self._authority = authority
        self._tls = _tls_context(authority, task.extra_ca if task else None)
        self._production = task.production if task else Production()
        self._upstream = task.upstream_proxy if task else None
        # Nobody has promised that the environment's proxy keeps out of production.
        self._proxy_resolves = (
            self._upstream.resolves if self._upstream else not self._production.ranges
        )
        self._direct = urllib3.PoolManager(maxsize=CONNECTIONS, ssl_context=self._tls)
        self._proxied: urllib3.ProxyManager | None = None
        # That of the registry's address, once it has answered.
        self._nearest: int | None = None
        # Tried last. A network that drops IPv6 would otherwise delay every request.
        self._unreachable: set[str] = set()

    def close(self) -> None:
        for pools in filter(None, (self._direct, self._proxied)):
            pools.clear()

    def request(
        self, url: str, headers: Mapping[str, str], form: bytes | None = None
    ) -> tuple[BaseHTTPResponse, bool]:
        """Follows redirects, and says whether the answer is from the origin that was asked."""
        if self._nearest is None and is_loopback(_host(place := _parsed(url))):
            # As for Docker, a registry on this host need not speak TLS.
            try:
                return self._follow(place, headers, form)
            except Transient:
                if self._nearest is not None:
                    raise
            self.base = f"http://{self._authority}"
            try:
                return self._follow(place._replace(scheme="http"), headers, form)
            finally:
                if self._nearest is None:
                    self.base = f"https://{self._authority}"
        return self._follow(_parsed(url), headers, form)

    def _follow(
        self, url: Url, headers: Mapping[str, str], form: bytes | None
    ) -> tuple[BaseHTTPResponse, bool]:
        origin, is_same, is_secure = _origin(url), True, self.base.startswith("https:")
        for _ in range(_MAX_REDIRECTS):
            if url.scheme != "https" and (is_secure or not is_loopback(_host(url))):
                raise ImageError(f"The registry points to {url.netloc} without TLS.")
            is_secure = url.scheme == "https"
            if not (is_same := is_same and _origin(url) == origin):
                headers = {name: each for name, each in headers.items() if name != "Authorization"}
                form = None
            response = self._send(url, headers, form)
            if not (location := response.get_redirect_location()):
                return response, is_same
            response.close()
            url = _parsed(location, url)
        raise ImageError(f"The registry redirects over {_MAX_REDIRECTS} times.")

    def _send(self, url: Url, headers: Mapping[str, str], form: bytes | None) -> BaseHTTPResponse:
        headers = {"Host": str(url.netloc), "User-Agent": "tightbox", **headers}
        failure: Exception | None = None
        routes = sorted(self._routes(url), key=lambda each: each[0].host in self._unreachable)
        for pool, near in routes:
            try:
                response = pool.urlopen(
                    *("POST" if form else "GET", url.request_uri, form, headers),
                    retries=False,
                    redirect=False,
                    assert_same_host=False,
                    timeout=_TIMEOUT,
                    preload_content=False,
                    decode_content=False,
                )
            except HTTPError as error:
                if isinstance(failure := error, ConnectTimeoutError):
                    self._unreachable.add(pool.host)
                    continue
                break
            self._nearest = near if self._nearest is None else self._nearest
            return response
        cause = failure.args[0] if isinstance(failure, SSLError) else None
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise ImageError(
                f"The certificate of {url.netloc} is not trusted: {cause.verify_message}. Name its "
                f"authority in SSL_CERT_FILE, or put that in /etc/docker/certs.d/{self._authority}/"
                "ca.crt."
            )
        raise Transient(f"{url.netloc} cannot be reached: {cause_of(failure)}.")

    def _routes(self, url: Url) -> list[tuple[urllib3.HTTPConnectionPool, int]]:
        """The address that was judged is the one that is dialled, however the name changes."""
        host, port = _host(url), _origin(url)[2]
        proxy = None if is_loopback(host) else self._proxy_for(url)
        self._refuse_production(url, [host])
        if is_delegated := proxy and self._proxy_resolves:
            # A name is the proxy's to resolve and to judge.
            found = {host: _PUBLIC}
            with suppress(ValueError):
                found = {host: nearness(host)}
        else:
            hint = " If only the proxy can, set network.upstream.resolve: proxy." * bool(proxy)
            found = {address: nearness(address) for address in _addresses(host, port, hint)}
            self._refuse_production(url, found)
        nearest = _LOCAL if self._nearest is None else self._nearest
        if not (found := {address: near for address, near in found.items() if near <= nearest}):
            raise ImageError(
                f"The registry points to {url.netloc}, an address of this host or its networks, "
                "which is not asked."
            )
        named = {"server_hostname": host} if url.scheme == "https" and not is_delegated else {}
        pools = proxy or self._direct
        return [
            (pools.connection_from_host(address, port, url.scheme, named), near)
            for address, near in found.items()
        ]

    def _refuse_production(self, url: Url, hosts: Iterable[str]) -> None:
        if any(is_in(self._production, each) for each in hosts):
            raise ImageError(
                f"Its pull would reach {url.netloc}, which is in production. Copy the image to "
                "another registry, or to a layout."
            )

    def _proxy_for(self, url: Url) -> urllib3.ProxyManager | None:
        text = urllib.request.getproxies_environment().get("https")
        if upstream := self._upstream:
            text = join_authority(upstream.host, upstream.port)
        if not text or urllib.request.proxy_bypass(str(url.netloc)):
            return None
        if self._proxied is None:
            try:
                proxy = parse_url(text if "://" in text else f"http://{text}")
                self._proxied = urllib3.ProxyManager(
                    proxy._replace(auth=None).url,
                    proxy_headers=urllib3.make_headers(proxy_basic_auth=self._proxy_login(proxy)),
                    proxy_ssl_context=self._tls,
                    ssl_context=self._tls,
                    maxsize=CONNECTIONS,
                )
            except ValueError:
                raise ImageError("HTTPS_PROXY is not the URL of an HTTP proxy.") from None
        return self._proxied

    def _proxy_login(self, proxy: Url) -> str | None:
        if not (variable := self._upstream and self._upstream.auth_from_env):
            return proxy.auth and unquote(proxy.auth)
        if ":" not in (login := os.environ.get(variable, "").strip()):
            raise ImageError(f"{variable} must hold the upstream proxy's user:password.")
        return login


def cause_of(error: BaseException | None) -> str:
    """In the innermost error's words, which are the plainest and quote no URL."""
    inner = error and (error.__cause__ or error.__context__)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return cause_of(inner) if inner else str(error)[:200]


def _addresses(host: str, port: int, hint: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError) as error:
        kind = Transient if getattr(error, "errno", 0) == socket.EAI_AGAIN else ImageError
        raise kind(f"The name {host} cannot be resolved: {cause_of(error)}.{hint}") from None


def _parsed(text: str, base: Url | None = None) -> Url:
    with suppress(LocationParseError, ValueError):
        url = parse_url(urljoin(base.url, text) if base else text)
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ImageError("The registry points to something that is not a web address.")


def _host(url: Url) -> str:
    """An address comes in its usual spelling."""
    host = str(url.host).strip("[]")
    with suppress(OSError, UnicodeError):
        return str(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    return host


def _origin(url: Url) -> tuple[str | None, str, int]:
    return url.scheme, _host(url), url.port or (443 if url.scheme == "https" else 80)


def _tls_context(authority: str, extra_ca: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Docker accepts the authority that a one-line openssl command makes, and this would not.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not any(ssl.get_default_verify_paths()[:2]):
        context.load_verify_locations(certifi.where())
    if extra_ca:
        context.load_verify_locations(cadata=extra_ca)
    for folder in (Path(os.path.expanduser(each), "certs.d", authority) for each in _CERTIFICATES):
        try:
            for path in folder.glob("*.crt"):
                context.load_verify_locations(path)
            for path in folder.glob("*.cert"):
                context.load_cert_chain(path, path.with_suffix(".key"), password="")
        except PermissionError:
            continue
        except OSError as error:
            raise ImageError(f"A certificate in {folder} cannot be read: {error}.") from None
    return context
