"""Reads the `mocks` and `replay` sections, and the files that they name."""

import ast
import json
import mimetypes
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from ipaddress import ip_address
from pathlib import Path

from tightbox.netpolicy.credentials import CredentialSpec
from tightbox.netpolicy.errors import Problem, quoted
from tightbox.netpolicy.mocks import spec
from tightbox.netpolicy.mocks.har import MAX_FILE, BadHar, read_har
from tightbox.netpolicy.mocks.match import Conditions, Pairs, parse_json
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.mocks.spec import Collection, FixedReply, Forward, Handler
from tightbox.netpolicy.mocks.store import MAX_COLLECTION, Refusal, Store
from tightbox.netpolicy.paths import BadPath, PathPattern
from tightbox.netpolicy.request import HTTP_TOKEN
from tightbox.netpolicy.rules import WEB_PORTS, Mock
from tightbox.netpolicy.taskfile import keys, network
from tightbox.netpolicy.taskfile.document import MAX_FILE_BYTES
from tightbox.netpolicy.taskfile.files import BodyFiles, find_file, read_file
from tightbox.netpolicy.taskfile.nodes import Node, Section, suggestion
from tightbox.netpolicy.taskfile.sandbox import NEVER_WHOLE_IN_A_HEADER
from tightbox.netpolicy.text import decode
from tightbox.system.sealed import Body

_BODY_KEYS = ("json", "body", "file")
_MAX_BODY_FILE = 32 * 1024 * 1024

_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection")
_STATUSES_WITHOUT_BODY = (204, 205, 304)
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")

_NAME = re.compile(r"\w[\w.-]{0,63}")
_LOCAL_SERVER = re.compile(r"(?i)(?:http://)?(?:\[([0-9a-f:]+)\]|([\w.]+)):([0-9]{1,5})/?")

_WHOLE_ANSWERS = ("sequence", "collection", "handler", "forward")
_ANSWERS = ("template", "events", *_WHOLE_ANSWERS)
_OPENS_JSON = re.compile(r'\s*(?:\{\s*"|\[)')


def read_mocks(node: Node) -> tuple[Mock, ...]:
    before = len(node.source.problems)
    bodies = BodyFiles()
    mocks = node.each(lambda each: _read_mock(each, bodies))
    if len(node.source.problems) > before:
        # The mock that defines a collection may be one that could not be read.
        return mocks
    bodies.load()
    defined: dict[str, Collection] = {}
    for mock in mocks:
        if isinstance(own := mock.answer, Collection) and own.items is not None:
            if own.name in defined:
                cause = f'Write just "collection: {own.name}" to share it, or give it another name.'
                message = f"{mock.label} defines the collection {own.name} again. {cause}"
                node.source.problems.append(Problem(mock.line, message))
            defined[own.name] = own
    return tuple(_with_collection(mock, defined, node) for mock in mocks)


def _read_mock(node: Node, bodies: BodyFiles) -> Mock:
    section = node.section(keys.MOCK)
    files: list[Path] = []
    method = section.read("method", network.read_method, None)
    path = section.read("path", network.read_path, None)
    kind = _only_one(section, (*_BODY_KEYS, *_ANSWERS))
    reply = _read_reply(section, files, bodies)
    host, ports = network.read_endpoint(section, grants_access=True)
    mock = Mock(
        host=host,
        ports=ports or WEB_PORTS,
        method=method,
        path=path,
        status=reply.status,
        headers=reply.headers,
        body=reply.body,
        label=node.where,
        line=node.line,
        ask=section.flag("ask"),
        match=section.read("match", _read_conditions, None),
        require_credential=section.read("require_credential", Node.word, None),
        faults=section.each("faults", network.read_fault),
    )
    if kind in _ANSWERS:
        mock = _with_answer(mock, section, kind, reply, files, bodies)
    return replace(mock, host_files=tuple(files))


def _with_answer(
    mock: Mock, section: Section, kind: str, reply: FixedReply, files: list[Path], bodies: BodyFiles
) -> Mock:
    value = section[kind]
    for key in ("status", "headers") if kind in _WHOLE_ANSWERS else ():
        if key in section:
            remedy = 'Put it under "match", if it is about the request.' * (key == "headers")
            raise section[key].error(
                f'cannot apply, since "{kind}" gives the whole reply. {remedy or "Remove it."}'
            )
    match kind:
        case "template":
            template = _read_template(value)
            is_json = _OPENS_JSON.match(template.text)
            default = "application/json" if is_json else "text/plain; charset=utf-8"
            headers = _with_body_type(reply, default, section.node).headers
            return replace(mock, answer=template, headers=headers)
        case "events":
            headers = _with_body_type(reply, "text/event-stream", section.node).headers
            if not value.items():
                raise value.error("is empty. List the events, like [{data: hello, delay: 1s}].")
            return replace(mock, answer=spec.EventStream(value.each(_read_event)), headers=headers)
        case "sequence":
            if not value.items():
                raise value.error("is empty. List the replies, like [{status: 503}, {body: ok}].")
            replies = value.each(lambda each: _read_reply(each.section(keys.REPLY), files, bodies))
            return replace(mock, answer=spec.ReplySequence(replies))
        case "handler":
            return replace(mock, answer=_read_handler(value, files))
        case "forward":
            return replace(mock, forward=read_forward(value))
    base = mock.path.text.rstrip("/") if mock.path else ""
    if not base or "*" in base:
        raise value.error('needs a "path" with no star, like /tickets. Its items lie beneath it.')
    try:
        item_path = PathPattern.parse(f"{base}/*")
    except BadPath as error:
        raise value.error(f'can have no items beneath its "path": {error}. Change it.') from None
    collection = _read_collection(value, base.rpartition("/")[2], files)
    return replace(mock, answer=collection, item_path=item_path)


def _with_collection(mock: Mock, defined: dict[str, Collection], node: Node) -> Mock:
    if not isinstance(wanted := mock.answer, Collection) or wanted.items is not None:
        return mock
    if wanted.name not in defined:
        remedy = f"Define it once, like {{name: {wanted.name}, items: []}}."
        message = f"{mock.label}.collection names {wanted.name}, which no mock defines. {remedy}"
        node.source.problems.append(Problem(mock.line, message))
    return replace(mock, answer=defined.get(wanted.name))


def unknown_credentials(
    mocks: Sequence[Mock], credentials: Sequence[CredentialSpec]
) -> Iterator[Problem]:
    """Find each `require_credential` that no planted credential could satisfy."""
    kinds = {each.name: each.kind for each in credentials}
    for mock in mocks:
        if name := mock.require_credential:
            start = f"{mock.label}.require_credential is {quoted(name)}"
            if name not in kinds:
                remedy = suggestion(name, kinds) if kinds else "Add it under credentials."
                yield Problem(mock.line, f"{start}, which the task does not plant. {remedy}")
            elif kinds[name] in NEVER_WHOLE_IN_A_HEADER:
                cause = f"whose kind {kinds[name]} is not sent whole in a header"
                yield Problem(mock.line, f"{start}, {cause}. Use another kind.")


def _read_conditions(node: Node) -> Conditions:
    section = node.section(keys.MATCH)
    query, headers = (section.read(key, _read_pairs, ()) for key in ("query", "headers"))
    if not all(HTTP_TOKEN.fullmatch(name) for name, _ in headers):
        raise section["headers"].error("has a bad name. Use letters, digits and dashes.")
    if not (section.values or node.value):
        raise node.error('is empty. Give it "query", "headers" or "json", or remove it.')
    wanted = section.read("json", lambda value: _read_json(value, ""), None)
    return Conditions(query, tuple((name.lower(), value) for name, value in headers), wanted)


def _read_pairs(node: Node) -> Pairs:
    return tuple(
        (name, value.text())
        for name, values in node.entries(str.strip).items()
        for value in ([values] if isinstance(values.value, str) else values.items())
    )


def _read_reply(section: Section, files: list[Path], bodies: BodyFiles) -> FixedReply:
    """A file that is read is added to `files`."""
    status = section.integer("status")
    headers = section.read("headers", _read_headers, ())
    body: Body
    match _only_one(section, _BODY_KEYS):
        case "json":
            body, content_type = _read_json(section["json"]).encode(), "application/json"
        case "file":
            path, body = bodies.add(section["file"], _MAX_BODY_FILE)
            files.append(path)
            kind, compression = _media_types().guess_type(path.name)
            content_type = kind if kind and not compression else "application/octet-stream"
        case _:
            body = section.read("body", Node.text, "").encode()
            content_type = "text/plain; charset=utf-8"
    reply = FixedReply(status, headers, body)
    return _with_body_type(reply, content_type, section.node) if body else reply


@cache
def _media_types() -> mimetypes.MimeTypes:
    """Python's own table, since the host's would make a digest differ between machines."""
    return mimetypes.MimeTypes()


def _with_body_type(reply: FixedReply, default: str, node: Node) -> FixedReply:
    if reply.status in _STATUSES_WITHOUT_BODY:
        raise node.error(f"has a body, which status {reply.status} forbids. Remove it, or use 200.")
    if any(name.lower() == "content-type" for name, _ in reply.headers):
        return reply
    return FixedReply(reply.status, (*reply.headers, ("Content-Type", default)), reply.body)


def _only_one(section: Section, names: tuple[str, ...]) -> str | None:
    given = [key for key in names if key in section]
    if len(given) > 1:
        raise section.node.error(f'has both "{given[0]}" and "{given[1]}". Keep one of them.')
    return given[0] if given else None


def _read_headers(node: Node) -> tuple[tuple[str, str], ...]:
    headers = []
    for name, values in node.entries(str.strip).items():
        if not HTTP_TOKEN.fullmatch(name):
            raise values.error("is not a header name. Use letters, digits and dashes.")
        if name.lower() in _FRAMING_HEADERS:
            raise values.error("is set by the proxy. Remove it.")
        for value in [values] if isinstance(values.value, str) else values.items():
            text = value.text().strip()
            if not text.isprintable():
                raise value.error("has a control character. Write it on one line.")
            headers.append((name, text))
    return tuple(headers)


def _read_json(node: Node, otherwise: str = ', or use "body" to send it as is') -> str:
    if isinstance(node.value, str) and node.value.lstrip().startswith(("{", "[")):
        raise node.error(f"is JSON inside a string. Remove the quotes around it{otherwise}.")
    return _to_json(node)


def _to_json(node: Node) -> str:
    if node.is_mapping:
        pairs = (f"{json.dumps(key)}: {_to_json(value)}" for key, value in node.entries().items())
        return f"{{{', '.join(pairs)}}}"
    if not isinstance(node.value, str):
        return f"[{', '.join(map(_to_json, node.items()))}]"
    if node.is_null:
        return "null"
    # Only what JSON itself would read as a number or a truth value becomes one.
    if node.is_plain and (
        node.value.lower() in ("true", "false") or _JSON_NUMBER.fullmatch(node.value)
    ):
        return node.value.lower()
    return json.dumps(node.text())


def _read_event(node: Node) -> tuple[float, bytes]:
    section = node.section(keys.EVENT)
    is_json = _only_one(section, ("data", "json")) == "json"
    data = _read_json(section["json"], "") if is_json else section["data"].text()
    lines = [f"{key}: {section[key].word()}" for key in ("event", "id") if key in section]
    lines += [f"data: {line}" for line in re.split(r"\r\n|\r|\n", data)]
    return section.read("delay", network.read_delay, 0.0), "\n".join([*lines, "", ""]).encode()


def _read_template(node: Node) -> spec.Template:
    # Jinja is slow to load, and only templates need it.
    from jinja2 import TemplateSyntaxError

    from tightbox.netpolicy.mocks.templates import check_template

    try:
        check_template(text := node.text())
    except TemplateSyntaxError as error:
        cause = f"{str(error.message).rstrip('.')}, on its line {error.lineno}"
        raise node.error(f"is not a Jinja template: {cause}. Correct it.") from None
    except (RecursionError, SyntaxError):
        raise node.error("is nested too deeply. Simplify it.") from None
    except ValueError:
        raise node.error("has a number that is too long. Put it in quotes.") from None
    return spec.Template(text)


def _read_collection(node: Node, default_name: str, files: list[Path]) -> Collection:
    section = node.section(keys.COLLECTION)
    name = section["name"].word() if "name" in section else default_name
    if not _NAME.fullmatch(name):
        raise node.error('needs a "name" of up to 64 letters, digits and dashes.')
    if not node.is_mapping:
        return Collection(name, items=None)
    place, text = node, "[]"
    if (key := _only_one(section, ("items", "file"))) == "file":
        path, data = read_file(place := section[key], MAX_COLLECTION)
        files.append(path)
        try:
            text = decode(data)
        except UnicodeError:
            raise place.error(f"names {path}, which is not in UTF-8. Save it as that.") from None
    elif key:
        place = section[key]
        text = f"[{', '.join(_read_json(each, '') for each in place.items())}]"
    try:
        items = parse_json(text)
        if not (isinstance(items, list) and all(isinstance(each, dict) for each in items)):
            raise ValueError("it is not a list of objects")
        collection = Collection(name, section.read("id_field", Node.word, "id"), json.dumps(items))
        Store(collection)
    except (ValueError, Refusal) as error:
        raise place.error(
            f'cannot seed the collection: {error}. Give JSON like [{{"id": 1, "title": "a"}}].'
        ) from None
    return collection


def _read_handler(node: Node, files: list[Path]) -> Handler:
    """The file is parsed, and never run."""
    section = node.section(keys.HANDLER)
    run = section["run"] if node.is_mapping else node
    file, _, function = run.word().rpartition(":")
    if not (file and function.isidentifier()):
        raise run.bad_value('which names no function. Write one like "service.py:handle".')
    path, source = read_file(replace(run, value=file), MAX_FILE_BYTES)
    files.append(path)
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        place = f" (line {line})" if (line := getattr(error, "lineno", None)) else ""
        raise run.error(f"names {path}, which is not valid Python{place}. Correct it.") from None
    names = {
        getattr(each, field, None) for each in ast.walk(tree) for field in ("name", "id", "asname")
    }
    if not names & {function, "*"}:
        raise run.error(f'names {path}, which does not define "{function}". Name what it does.')
    handler = Handler(path, function, source)
    timeout = section.read("timeout", network.read_delay, handler.timeout)
    if not timeout:
        raise section["timeout"].bad_value("in which nothing could run. Write one like 10s.")
    return replace(handler, timeout=timeout)


def read_forward(node: Node) -> Forward:
    found = _LOCAL_SERVER.fullmatch(node.word())
    if not (found and 0 < int(found[3]) < 0x10000):
        raise node.bad_value('which is not a plain HTTP server. Write one like "127.0.0.1:8000".')
    host = found[1] or found[2]
    try:
        address = ip_address("127.0.0.1" if host.lower() == "localhost" else host)
    except ValueError:
        address = None
    if address is None or not address.is_loopback or getattr(address, "ipv4_mapped", None):
        raise node.bad_value(
            "which is not a loopback address. For another machine, write an allow rule."
        )
    return Forward(str(address), int(found[3]))


def read_replay(node: Node, like: Recording | None = None) -> Recording:
    """With `like`, only the file changes."""
    section = node.section(keys.REPLAY)
    ignore_query = tuple(sorted(section.each("ignore_query", Node.word)))
    ignore_body = section.flag("ignore_body")
    if like:
        ignore_query, ignore_body = like.ignore_query, like.ignore_body
    file = section["file"] if node.is_mapping else node
    found = find_file(file, MAX_FILE)
    path, read = found.path, lambda: read_har(found.read())
    try:
        return Recording(path, found.digest, read, ignore_query, ignore_body, node.line)
    except BadHar as error:
        raise file.error(
            f'names {path}, which {error}. Save it again, or make one with "tightbox run --record".'
        ) from None
