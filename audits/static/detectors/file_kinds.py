"""Knows the files that exist to hold secrets, by their name or their content."""

import hashlib
import re
from collections.abc import Iterator

from tightbox.audits.static.detectors.encoded import decode_base64
from tightbox.audits.static.detectors.names import TOKEN, Holds, Syntax, holds, is_secret_under
from tightbox.audits.static.detectors.values import could_be_secret, is_random
from tightbox.netpolicy.secret_patterns import Secret

KEYSTORE = "keystore"
DOWNLOADED = (
    r"/\.cache/(?:pip/http(?:-v2)?|uv/(?:archive|sdists)-v\d+|yarn/v\d+|pypoetry/cache)/"
    r"|/\.npm/_cacache/|/pnpm/store/|(?:conda|forge|mamba)\d?/pkgs/"
)
"""Matches the paths at which package managers keep what they fetched, often under no name."""

_CREDENTIAL_FILE = re.compile(
    r"""(?x)(?:^|/)(?:
        [._]netrc | \.authinfo | \.?git-credentials | git/credentials | \.git/config | \.gitconfig
      | \.?pgpass(?:\.conf)? | \.pg_service\.conf | \.my(?:login)?\.cnf | \.npmrc
      | \.yarnrc(?:\.yml)? | \.bundle/config | \.gradle/gradle\.properties
      | \.pypirc | pip\.conf | pypoetry/auth\.toml | \.(?:aws|cargo|gem)/credentials(?:\.toml)?
      | \.s3cfg | \.boto | \.passwd-s3fs | \.(?:azure|kube)/[^/]+ | kubeconfig | gcloud/[^/]+
      | application_default_credentials\.json | \.docker/config\.json | \.docker(?:cfg|configjson)
      | (?:containers|composer)/auth\.json | gh/hosts\.yml | rclone\.conf | kaggle\.json
      | \.m2/settings\.xml | \.databrickscfg | \.terraformrc | credentials\.tfrc\.json
      | [^/]*\.tfstate(?:\.backup)? | \.(?:bash|zsh|sh|mysql|psql|rediscli)_history | fish_history
    )$"""
)
_PROGRAM = re.compile(
    r"\.(?:py[icx]?|[cm]?[jt]sx?|map|java|kt|scala|groovy|go|rs|rb|php|p[lm]|[ch](?:pp|c|xx)?|cs|swift"
    r"|lua|vim|el|css)$"
)
_NETRC = re.compile(rb"(?m)^(?:machine \S+|default)\s+(?:login \S+\s+)?password\s")
_PGPASS = re.compile(rb"(?m)^[^#:\n][^:\n]*+:(?:\d+|\*):[^:\n]*+:[^:\n]*+:([^\r\n]+)")
_LONE_VALUE = re.compile(rb"\s*(\S{8,4096})\s*")
# As a cloud's console or a password manager exports them.
_EXPORT = re.compile(r"(?i)(?:credentials|accesskeys|passwords)\.csv$")
_HEADING_OF_LOGINS = re.compile(
    rb'(?i)(?=.*(?:^|[,"_])(?:ur[li]|web ?site)"?,)(?=.*(?:user|login) ?name).*password'
)
_LINE = re.compile(rb"[^\r\n]+")
_CELL = re.compile(rb'"?([^,"]*+)"?(?:,|$)')
_MANIFEST = re.compile(rb"""kind"?: ?["']?Secret\b""")
_END_OF_MANIFEST = re.compile(rb"(?m)^---")
_ENTRIES = re.compile(
    rb"""(?m)^( *)(data|stringData):[ \r]*\n((?:\1 [^\n]*+\n?|\r?\n)*+)"""
    rb"""|"(data|stringData)": ?\{([^{}]*+)"""
)
_ENTRY = re.compile(rb"""(?<![\w.-])([\w.-]++)"?: *+["']?([^\s"',]++)""")
_GENERATED = re.compile(
    rb'"type": ?"random_password"(?s:.){0,2000}?"result": ?"([^\n]{8,200}?)"[,\s}]'
)

_JAVA_KEY = bytes.fromhex("060a2b060104012a02")
_PKCS12 = re.compile(rb"(?s)\x30(?:\x82..|\x83...|\x80)\x02\x01\x03\x30")
_PKCS12_KEY_BAG = bytes.fromhex("060b2a864886f70d010c0a01")
_KEEPASS = b"\x03\xd9\xa2\x9a"
_GNUPG = re.compile(
    rb"(?m)\A\(\d\d:(?:protected-)?private-key\(|^Key: \((?:protected-)?private-key"
)


def is_credential_file(name: str) -> bool:
    return bool(_CREDENTIAL_FILE.search(name))


def is_program(name: str) -> bool:
    return bool(_PROGRAM.search(name))


def syntax_of(name: str, data: bytes) -> Syntax:
    head = data[:4096]
    if is_credential_file(name):
        return Syntax.CREDENTIALS
    if is_program(name) or b"\0" in head:
        return Syntax.CODE
    # A copy may have any name, and a git object has none.
    is_login = (
        (b"clusters:" in head and b"\nusers:" in data)
        or (head.startswith(b"{") and b'"auths"' in head[:40])
        or _NETRC.match(head)
    )
    return Syntax.CREDENTIALS if is_login else Syntax.SETTINGS


def secrets_by_kind(name: str, data: bytes) -> Iterator[Secret]:
    """Those that no name stands before."""
    folder, _, base = name.rpartition("/")
    if is_keystore(base, data):
        yield Secret(KEYSTORE, 0, hashlib.sha256(data).hexdigest())
    if len(data) < 4200 and (lone := _LONE_VALUE.fullmatch(data)) and data.isascii():
        stem = base.removesuffix(".txt")
        is_named = holds(stem) in (Holds.PASSWORD, Holds.TOKEN) or stem.endswith(".key")
        is_setting = re.match(rb"[A-Za-z_]{4,}=[^=]|[{\[]\"\w+\"|<\w+>", lone[1]) or is_program(
            base
        )
        if (is_named or folder.endswith("secrets")) and not is_setting:
            yield from _if(is_random(lone[1].decode(), 12), lone, 1)
    if "pgpass" in base or base == ".passwd-s3fs" or _PGPASS.match(data[:400]):
        for line in _PGPASS.finditer(data):
            password = line[1].decode(errors="replace")
            yield from _if((could_be_secret if "pgpass" in base else is_random)(password), line, 1)
    if b'"terraform_version"' in data[:200] or ".tfstate" in base:
        for resource in _GENERATED.finditer(data):
            yield from _if(could_be_secret(resource[1].decode(errors="replace")), resource, 1)
    if _EXPORT.search(base) or (base.endswith(".csv") and _HEADING_OF_LOGINS.match(data[:400])):
        yield from _in_columns(data)
    if not is_program(base) and _MANIFEST.search(data):
        yield from _in_manifests(data)


def is_keystore(base: str, data: bytes) -> bool:
    """One with a private key. A store of trusted certificates has none."""
    if data.startswith((b"\xfe\xed\xfe\xed", b"\xce\xce\xce\xce")):
        return _JAVA_KEY in data
    if _PKCS12.match(data):
        return _PKCS12_KEY_BAG in data
    is_keytab = base.endswith("keytab") and data.startswith(b"\x05\x02")
    return is_keytab or data.startswith(_KEEPASS) or bool(_GNUPG.search(data[:100]))


def _in_columns(data: bytes) -> Iterator[Secret]:
    heading = data.partition(b"\n")[0]
    names = heading.decode(errors="replace").split(",")[:50]
    for line in _LINE.finditer(data, len(heading)):
        for name, cell in zip(names, _CELL.finditer(data, *line.span()), strict=False):
            value = cell[1].decode(errors="replace")
            yield from _if(is_secret_under(name[-100:], value, Syntax.SETTINGS), cell, 1)


def _in_manifests(data: bytes) -> Iterator[Secret]:
    """Every entry of a Kubernetes Secret is meant as one, whatever its name."""
    start = 0
    for end in (*(mark.start() for mark in _END_OF_MANIFEST.finditer(data)), len(data)):
        blocks = _ENTRIES.finditer(data, start, end) if _MANIFEST.search(data, start, end) else ()
        for block in blocks:
            for entry in _ENTRY.finditer(data, *block.span(block.lastindex or 0)):
                is_encoded = (block[2] or block[4]) == b"data"
                plain = decode_base64(entry[2]) if is_encoded else entry[2]
                name, value = entry[1].decode(), plain.decode("latin-1").strip()
                is_named = is_secret_under(name, value, Syntax.CREDENTIALS)
                yield from _if(value.isascii() and (is_named or is_random(value, 12)), entry, 2)
        start = end


def _if(is_secret: bool, match: re.Match[bytes], group: int) -> Iterator[Secret]:
    if is_secret:
        yield Secret(TOKEN, match.start(group), match[group].decode(errors="replace"))
