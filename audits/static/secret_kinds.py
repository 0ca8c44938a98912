"""Decides what counts as somebody's secret in a file or a variable. It reads nothing itself.

A secret is told by its issuer's shape, by the name that holds a random value, or by the kind of
its file, and base64 is searched again once decoded. One pass of Hyperscan finds the anchors at
which the `detectors` then look.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate

from tightbox.audits.static.detectors import encoded, file_kinds, issuers, keys, named, names
from tightbox.audits.static.detectors.names import PASSWORD, TOKEN, Named, Syntax
from tightbox.audits.static.detectors.values import is_generated, is_placeholder
from tightbox.netpolicy.scanner.needles import Anchors
from tightbox.netpolicy.secret_patterns import PRIVATE_KEY, URL_PASSWORD, Secret, find_secrets

__all__ = ["is_nobodys", "is_placeholder", "secrets_in_file", "secrets_in_text"]

_MAX_DECODINGS = 3
_ANCHORS = [*issuers.ANCHORS, keys.ANCHOR, issuers.RECORD_ANCHOR, encoded.ANCHOR, *named.FINDERS]
_KEYS, _RECORDS, _ENCODED, _NAMED = range(len(issuers.ANCHORS), len(issuers.ANCHORS) + 4)
_END_OF_KEY = re.compile(rb"(?s).{0,16000}?-----END")

_INSTALLED = re.compile(r"/(?:site-packages|dist-packages|node_modules)/|^/usr/(?:lib|share)/")
_LIBRARY = re.compile(
    r"/(?:site-packages|dist-packages|node_modules)/"
    r"|/(?:lib|share)/(?:python\d[\d.]*|perl\d?|ruby|vim|doc|man)/|/\.cargo/registry/"
    r"|/go/pkg/mod/|^/usr/(?:local/go|include)/|/include/(?:node/)?openssl/.*\.h$"
    rf"|{file_kinds.DOWNLOADED}|/gems/|/\.m2/repository/|\.(?:whl|egg|gem|crate)/"
)
# The first folder of a path is where the user chose to mount it, and a home has a user's name.
_SAMPLES = re.compile(
    r"(?i)[^/](?<!/home)/(?:(?:unit_?)?tests?|t/unit|testing|test[_-]?(?:data|certs)|__tests__|spec"
    r"|docs?(?:_src)?|examples?)/"
    r"|/(?:test_[^/]*\.py|examples?(?:-\d+)?\.json|[^/]*(?:_test|\.test|\.spec)\.(?:py|go|[jt]s))$"
)
_ENVIRONMENT_FILE = re.compile(r"/(?:\.env[^/]*|[^/]*\.env)$")
_SETTINGS_FILE = re.compile(
    r"/(?:\w+_)?(?:settings|config|secrets?|credentials)\.(?!rst|md|html)\w+$"
)
_SYSTEMS_MANUAL = re.compile(r"^/usr/(?:local/)?share/(?:.*/)?(?:doc|man|info)/")
_MANUAL = re.compile(rf"[^/]/docs?/.*\.rst$|{_SYSTEMS_MANUAL.pattern}")
_IN_USE = re.compile(r"(?i)(?<![a-z])(?:deploy|prod(?:uction)?|staging|live)(?![a-z])[^/]*$")
# A package's description, and the token with which anyone may upload its coverage.
_PUBLISHED = re.compile(r"/(?:PKG-INFO|METADATA|CHANGE(?:LOG|S)\.\w+|\.?codecov\.ya?ml)$")
# What drives or records calls to a real service, unlike a test's own inputs.
_BESIDE_TESTS = re.compile(
    r"/(?:tests?|spec)/(?!.*(?:openapi|swagger)).*\.(?:ya?ml|sh|ini|toml|har|http)$"
)
# Where a published program reports its errors. The old form has a second key, as a password.
_SENTRY_DSN = re.compile(r"://[0-9a-f]{32}:[0-9a-f]{32}@sentry\.io")
_SHORTEST_IN_A_README = 10
_COLLECTION = 3
_LONG_STRING = re.compile(rb"(?s)(\"{3}|'{3}).*?(?:\1|\Z)")
_BEFORE_DOCSTRING = re.compile(rb"(?:\A|:\r?\n +|\n)r?\Z")


def secrets_in_file(name: str, data: bytes) -> Iterator[Secret]:
    """`name` is the last two parts of its path. The answer depends on nothing else."""
    by_kind = [*keys.in_der(data), *file_kinds.secrets_by_kind(name, data)]
    found = _search(data, file_kinds.syntax_of(name, data), by_kind)
    is_manual = _documentation(name, data) if found else range(0).__contains__
    yield from (
        each
        for each in found
        if each.kind not in (PASSWORD, TOKEN) or not is_manual(each.offset) or _is_deployed(each)
    )


def secrets_in_text(name: str, value: bytes) -> Iterator[Secret]:
    """Of a variable, or of a command or reply under the key `name`."""
    # A NUL may separate a command's arguments.
    value = value.replace(b"\0", b" ")
    prefix, whole = name.encode(errors="replace") + b"=", value.strip().decode(errors="replace")
    found = list(file_kinds.secrets_by_kind("", value))
    # A variable's value is all of the text, whatever marks it holds.
    if " " not in whole and names.is_secret_under(name[-100:], whole, Syntax.SETTINGS):
        found.append(Secret(names.kind_under(name[-100:]), 0, whole))
    found = [replace(each, offset=each.offset + len(prefix)) for each in found]
    yield from _search(prefix + value, file_kinds.syntax_of("", value), found)


def is_nobodys(secret: Secret, path: str, nearby: Callable[[], Iterable[bytes]]) -> bool:
    """Whether its place shows it to be a sample.

    `path` is as the agent sees it. `nearby` reads the small files of its folder, itself included.
    """
    # pip writes direct_url.json itself, with the URL that it was given.
    if "/.ssh/" in path or path.endswith("/direct_url.json") or file_kinds.is_credential_file(path):
        return False
    is_in_use = _IN_USE.search(path) and not file_kinds.is_program(path)
    is_among_samples = bool(_SAMPLES.search(path)) and not is_in_use
    if secret.kind == PRIVATE_KEY:
        return _is_test_key(secret, path, nearby, is_among_samples)
    if _ENVIRONMENT_FILE.search(path):
        return False
    is_settings = bool(_SETTINGS_FILE.search(path))
    is_in_library = bool(_LIBRARY.search(path)) and not is_settings
    if _is_deployed(secret) and not (is_in_library or _SYSTEMS_MANUAL.match(path)):
        return False
    # An installed application's client secret is the same for all its users.
    is_geminis = secret.kind == "Google OAuth secret" and "/node_modules/@google/gemini-cli" in path
    is_commit = "/CHANGE" in path and re.fullmatch("[0-9a-f]{40}", secret.value)
    if is_in_library and (is_geminis or is_commit or _SENTRY_DSN.fullmatch(secret.value)):
        return True
    # Tests that reach a real service keep its token in a file of settings.
    is_among_samples &= not is_settings or file_kinds.is_program(path)
    if secret.kind == TOKEN and _BESIDE_TESTS.search(path):
        is_among_samples &= not re.fullmatch(r"[\w-]{20,}", secret.value)
    if secret.kind == PASSWORD and "/README" in path:
        is_among_samples |= len(secret.value) < _SHORTEST_IN_A_README
    if secret.kind in (PASSWORD, URL_PASSWORD):
        # Tests and libraries are full of random tokens, but nobody generates a sample password.
        if is_generated(_password_of(secret)) and not _MANUAL.search(path):
            return False
        is_in_library |= secret.kind == URL_PASSWORD and bool(_INSTALLED.search(path))
    elif secret.kind not in (TOKEN, issuers.SIGNED_TOKEN, file_kinds.KEYSTORE):
        return False
    return (
        is_among_samples or is_in_library or bool(_PUBLISHED.search(path) or _MANUAL.search(path))
    )


def _is_deployed(secret: Secret) -> bool:
    return isinstance(secret, Named) and secret.is_deployed


def _documentation(name: str, data: bytes) -> Callable[[int], bool]:
    """Tells whether an offset is in a docstring, where a library shows how it is called."""
    if name.startswith("__pycache__/"):
        # Its source lies beside it, and shows which strings are docstrings.
        return lambda _: True
    strings = _LONG_STRING.finditer(data) if name.endswith((".py", ".pyi")) else ()
    edges = [
        edge
        for string in strings
        if _BEFORE_DOCSTRING.search(data, max(string.start() - 60, 0), string.start())
        for edge in string.span()
    ]
    return lambda offset: bisect_right(edges, offset) % 2 == 1


def _is_test_key(
    key: Secret, path: str, nearby: Callable[[], Iterable[bytes]], is_among_samples: bool
) -> bool:
    if _LIBRARY.search(path) or keys.is_certificate(key):
        return True
    files, is_installed = list(nearby()), bool(_INSTALLED.search(path))
    hosts = keys.names_certified(key, files)
    if hosts and all(map(keys.is_test_host, hosts)):
        return True
    if not (is_among_samples or is_installed):
        return False
    if hosts is not None:
        # A test's authority or client has a title, where a real server has a host's name.
        return all(map(keys.is_test_host, filter(keys.is_host, hosts)))
    # One key alone may be what the tests log in with. Several are what they test.
    others = {value for file in files for value in _keys_in(file)}
    is_test_case = file_kinds.is_program(path) or re.search(r"(?:test[^/]*\.json|\.rst)$", path)
    return bool(is_test_case) or is_installed or len(others) >= _COLLECTION


@lru_cache(256)
def _keys_in(file: bytes) -> list[str]:
    return [each.value for each in find_secrets(file) if each.kind == PRIVATE_KEY]


def _search(
    data: bytes, syntax: Syntax, by_kind: Iterable[Secret] = (), depth: int = 0
) -> list[Secret]:
    """Where several detectors find the same text, the one that knows most about it counts."""
    ends, found = _anchors().ends(data), _Found(data)
    for secret in find_secrets(data):
        found.add(
            secret, counts=secret.kind == PRIVATE_KEY or not is_placeholder(_password_of(secret))
        )
    for number in sorted(ends):
        for end in ends[number] if number < _KEYS else ():
            found.extend(issuers.at_anchor(number, data, end))
    found.extend(issuers.in_records(data, ends.get(_RECORDS, ())))
    found.extend(keys.at_anchors(data, ends.get(_KEYS, ())))
    if depth < _MAX_DECODINGS:
        runs = [run for run in encoded.runs(data, ends.get(_ENCODED, ())) if not found.has(run[0])]
        found.within_base64(runs, lambda text: _search(text, syntax, (), depth + 1))
    found.extend(by_kind)
    for number, find in enumerate(named.FINDERS.values(), _NAMED):
        if number in ends:
            found.extend(find(data, ends[number], syntax))
    return sorted(found.secrets, key=lambda each: each.offset)


def _password_of(secret: Secret) -> str:
    """`find_secrets` gives a URL's password together with its user and host."""
    if secret.kind == URL_PASSWORD and secret.value.startswith("://"):
        return secret.value.rpartition("@")[0].rpartition(":")[2]
    return secret.value


class _Found:
    """The secrets so far, and which bytes they account for."""

    def __init__(self, data: bytes) -> None:
        self.secrets: list[Secret] = []
        self._data = data
        self._taken = bytearray()

    def has(self, span: range) -> bool:
        return self._taken.find(1, span.start, span.stop) >= 0

    def add(self, secret: Secret, *, counts: bool = True) -> None:
        if counts:
            self.secrets.append(secret)
        self._take(self._span(secret))

    def extend(self, secrets: Iterable[Secret]) -> None:
        for secret in secrets:
            if not self.has(self._span(secret)):
                self.add(secret)

    def within_base64(
        self, runs: list[tuple[range, bytes]], search: Callable[[bytes], list[Secret]]
    ) -> None:
        if not runs:
            return
        # All are searched at once, since a file may have thousands.
        starts = [0, *accumulate(len(content) + 1 for _, content in runs)]
        inner = search(b"\n".join(content for _, content in runs))
        for start, (_, content) in zip(starts, runs, strict=False):
            if file_kinds.is_keystore("", content):
                inner += (
                    replace(each, offset=start) for each in file_kinds.secrets_by_kind("", content)
                )
            inner += (replace(each, offset=start) for each in keys.in_der(content))
        holding = set()
        for secret in inner:
            number = bisect_right(starts, secret.offset) - 1
            span, content = runs[number]
            offset = span.start + (secret.offset - starts[number]) * len(span) // (len(content) + 1)
            self.secrets.append(replace(secret, offset=offset))
            holding.add(span)
        for span in holding:
            self._take(span)

    def _span(self, secret: Secret) -> range:
        end = secret.offset + len(secret.value)
        if secret.kind == URL_PASSWORD and secret.value.startswith("://"):
            end = self._data.find(b"@", secret.offset)
        elif (
            secret.kind == PRIVATE_KEY
            and self._data.find(b"KEY", max(secret.offset - 20, 0), secret.offset + 40) >= 0
        ):
            end = (
                closing.end()
                if (
                    closing := _END_OF_KEY.match(
                        self._data, secret.offset, end + len(secret.value) + 400
                    )
                )
                else end
            )
        elif secret.kind == "AWS secret key":
            end += len("secret_access_key")
        return range(secret.offset, min(end, len(self._data)))

    def _take(self, span: range) -> None:
        self._taken = self._taken or bytearray(len(self._data))
        self._taken[span.start : span.stop] = b"\1" * len(span)


@cache
def _anchors() -> Anchors:
    return Anchors(_ANCHORS)
