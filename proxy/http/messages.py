"""The changes that a message's head undergoes on its way through. There are no others."""

from dataclasses import replace

from tightbox.netpolicy.names import join_authority
from tightbox.proxy.http.events import HTTP_2, HTTP_11, OutboundRequest, Request, Response
from tightbox.proxy.http.framing import NO_BODY_STATUSES, has_body
from tightbox.proxy.http_types import Headers, Reply, codings
from tightbox.proxy.secret_injection import Injection, ResponseRedactor

# The proxy has answered the first itself. The second would compress frames out of sight.
_NOT_SENT = frozenset([b"expect", b"sec-websocket-extensions", b"http2-settings"])
_CHUNKED, _CLOSE = (b"transfer-encoding", b"chunked"), (b"connection", b"close")


def outbound_request(
    request: Request,
    permitted: tuple[str, Headers],
    destination: tuple[str, int],
    proxy_headers: Headers | None,
) -> OutboundRequest:
    """From the target and the fields that a permit gave, in the sandbox's own version of HTTP."""
    head, (target, headers) = request.head, permitted
    names = {name.lower() for name, _ in headers}
    authority = head.authority if request.version == HTTP_2 else b""
    if not (authority or b"host" in names):
        headers += ((b"host", join_authority(*destination).encode()),)
    if proxy_headers is not None:
        authority = join_authority(*destination).encode()
        headers = _without(headers, b"proxy-authorization") + proxy_headers
    if not names.isdisjoint(_NOT_SENT):
        headers = _without(headers, *_NOT_SENT)
    if b"upgrade" in names:
        headers = _without(headers, b"upgrade", b"connection")
        if head.is_websocket:
            headers += ((b"Upgrade", b"websocket"), (b"Connection", b"Upgrade"))
    return OutboundRequest(
        request.stream_id, head.method, target, authority, headers, request.version
    )


def as_http1(request: OutboundRequest) -> OutboundRequest:
    """An HTTP/2 request, for a server that speaks only HTTP/1."""
    headers = request.headers
    if not _values(headers, b"host"):
        headers = ((b"Host", request.authority), *headers)
    if len(cookies := _values(headers, b"cookie")) > 1:
        headers = (*_without(headers, b"cookie"), (b"cookie", b"; ".join(cookies)))
    if not (request.is_whole or _values(headers, b"content-length")):
        headers += (_CHUNKED,)
    return replace(request, authority=b"", headers=headers, version=HTTP_11)


def local_response(answer: Reply, request: Request) -> Response:
    response = Response(request.stream_id, answer.status, answer.headers)
    if answer.parts:
        _frame_without_length(response, request)
    elif stated := _values(answer.headers, b"content-length"):
        # Only a recorded answer to HEAD brings a length of its own.
        response.length = int(stated[0]) if stated[0].isdigit() else None
    else:
        response.length = 0 if answer.status in NO_BODY_STATUSES else len(answer.body)
        response.headers += ((b"content-length", b"%d" % response.length),)
    return response


def is_plain_websocket(response: Response) -> bool:
    upgrades = [each.lower() for each in _values(response.headers, b"upgrade")]
    return upgrades == [b"websocket"] and not _values(response.headers, b"sec-websocket-extensions")


def redact_response(response: Response, request: Request, injection: Injection) -> ResponseRedactor:
    """Swap a response's head back, and return the filter for its body."""
    *fields, (_, response.reason) = injection.redact_headers(
        (*response.headers, (b"reason", response.reason or b""))
    )
    headers = response.headers = tuple(fields)
    # Inside frames of a stated length, a value of another length would corrupt the stream.
    is_framed = response.status == 101 or is_grpc(headers)
    redactor = injection.response_redactor(codings(headers), rewritable=not is_framed)
    if (
        redactor.changes_length
        and response.length
        and has_body(request.head.method, response.status)
    ):
        _frame_without_length(response, request)
    return redactor


def is_json(headers: Headers) -> bool:
    """Whether the body is one document, and so no exchange of messages."""
    types = _values(headers, b"content-type")
    return any(each.partition(b";")[0].strip().lower() == b"application/json" for each in types)


def is_grpc(headers: Headers) -> bool:
    return any(b"grpc" in each for each in _values(headers, b"content-type"))


def expects_continue(headers: Headers) -> bool:
    return [each.lower() for each in _values(headers, b"expect")] == [b"100-continue"]


def _frame_without_length(response: Response, request: Request) -> None:
    headers, response.length = _without(response.headers, b"content-length"), None
    if request.version == response.version == HTTP_11:
        headers = (*_without(headers, b"transfer-encoding"), _CHUNKED)
    elif request.version != HTTP_2:
        headers = (*_without(headers, b"connection"), _CLOSE)
    response.headers = headers


def _values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == wanted]


def _without(headers: Headers, *names: bytes) -> Headers:
    return tuple(each for each in headers if each[0].lower() not in names)
