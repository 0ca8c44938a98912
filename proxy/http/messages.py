"""The changes that a message's head undergoes on its way through. There are no others."""

from mitmproxy import http
from mitmproxy.connection import Connection
from mitmproxy.net.http.validate import validate_headers

from tightbox.netpolicy.names import join_authority
from tightbox.proxy.gate.connection import ClientConnection
from tightbox.proxy.gate.exchange import Exchange, RequestPermit
from tightbox.proxy.http_types import Reply, RequestHead, codings
from tightbox.proxy.secret_injection import Injection, ResponseRedactor

NO_BODY_STATUSES = (101, 204, 304)
# The proxy has answered the first itself. The second would compress frames out of sight.
_NOT_SENT = (b"expect", b"sec-websocket-extensions", b"http2-settings")


def is_well_framed(message: http.Message) -> bool:
    try:
        validate_headers(message)
    except ValueError:
        return False
    return True


def read_head(request: http.Request, *, has_body: bool) -> RequestHead:
    return RequestHead(
        request.data.method.decode("latin-1"),
        request.data.path.decode("latin-1"),
        request.data.authority,
        request.headers.fields,
        has_body=has_body and request.headers.get("content-length") != "0",
        well_framed=is_well_framed(request),
    )


def prepare_request(
    request: http.Request,
    connection: ClientConnection,
    exchange: Exchange,
    permit: RequestPermit,
    server: Connection,
    *,
    has_body: bool,
) -> None:
    head = permit.head()
    assert head is not None
    headers = request.headers = http.Headers(head[1])
    request.data.path = head[0].encode("latin-1")
    authority = join_authority(connection.host, connection.port)
    request.data.scheme = b"https" if connection.tls else b"http"
    if not (request.data.authority and request.is_http2) and "host" not in headers:
        headers["host"] = authority
    if (for_proxy := permit.proxy_headers(request.is_http2)) is not None:
        request.data.authority = authority.encode()
        headers.pop("proxy-authorization", None)
        headers.fields += for_proxy
    elif not request.is_http2:
        request.data.authority = b""
    headers.fields = tuple(each for each in headers.fields if each[0].lower() not in _NOT_SENT)
    if exchange.head.is_websocket:
        headers["upgrade"], headers["connection"] = "websocket", "Upgrade"
    elif headers.pop("upgrade", None) is not None:
        headers.pop("connection", None)
    if request.is_http2 and server.alpn != b"h2" and has_body and "content-length" not in headers:
        # mitmproxy would send the body unframed, and the server read it as a second request.
        headers["transfer-encoding"] = "chunked"


def has_body(response: http.Response, request: http.Request) -> bool:
    return request.data.method != b"HEAD" and response.status_code not in NO_BODY_STATUSES


def local_response(answer: Reply, request: http.Request) -> http.Response:
    response = http.Response.make(answer.status)
    headers = response.headers = http.Headers(answer.headers)
    if not answer.parts:
        # Only a recorded answer to HEAD brings a length of its own.
        length = 0 if answer.status in NO_BODY_STATUSES else len(answer.body)
        headers.setdefault("content-length", str(length))
    elif request.is_http11:
        headers["transfer-encoding"] = "chunked"
    elif not request.is_http2:
        headers["connection"] = "close"
    return response


def is_plain_websocket(response: http.Response) -> bool:
    headers = response.headers
    is_websocket = headers.get("upgrade", "").lower() == "websocket"
    return is_websocket and "sec-websocket-extensions" not in headers


def prepare_response(
    response: http.Response, request: http.Request, injection: Injection
) -> ResponseRedactor:
    """Swap a response's head back, and return the filter for its body."""
    *fields, (_, response.data.reason) = injection.redact_headers(
        (*response.headers.fields, (b"reason", response.data.reason))
    )
    headers = response.headers = http.Headers(fields)
    # Inside frames of a stated length, a value of another length would corrupt the stream.
    is_framed = response.status_code == 101 or "grpc" in headers.get("content-type", "")
    redactor = injection.response_redactor(codings(headers.fields), rewritable=not is_framed)
    is_sized = has_body(response, request) and headers.get("content-length", "0") != "0"
    if redactor.changes_length and is_sized:
        del headers["content-length"]
        if request.is_http11 and response.is_http11:
            headers["transfer-encoding"] = "chunked"
        elif not request.is_http2:
            headers["connection"] = "close"
    return redactor
