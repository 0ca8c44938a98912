"""Finds a random value by what introduces it: a secret's name, a header, a flag or a URL.

No format is parsed, since a chunk, a template or a git object may be in none. Every pattern starts
at an anchor and reads a bounded stretch.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import unquote

from tightbox.audits.static.detectors.encoded import decode_base64, is_in_base85
from tightbox.audits.static.detectors.names import (
    NAME_ANCHOR,
    PASSWORD,
    TOKEN,
    Holds,
    Named,
    Syntax,
    holds,
    is_secret_under,
    kind_under,
)
from tightbox.audits.static.detectors.values import could_be_secret, is_random
from tightbox.netpolicy.secret_patterns import URL_PASSWORD, Secret

_NAME_HEAD = re.compile(rb"[\w.-]{0,60}")
_WORD_BEFORE = re.compile(rb"([A-Za-z]+) \Z")
_QUOTE = r"""\\{0,3}["'`]"""
_LINK = re.compile(
    rf"""(?x)(?P<tail>[\w-]{{0,40}}+)(?:
        # The name and the value are fields of one record, in XML, YAML, JSON or HCL.
        (?:{_QUOTE})?(?:</\w{{1,12}}>|[ ]?:?[ ]?\{{|,)?\s{{0,40}}+
            (?:(?:type|sensitive|description)[ ]*=[^\n]{{1,120}}\s{{1,40}}+){{0,3}}
            (?:<(?:value|string)>|(?:{_QUOTE})?(?:[vV]alue|default)(?:{_QUOTE})?[ ]{{0,12}}[:=][ ]?)
      | (?P<tag>"?(?:[ ][\w:]{{1,20}}="[^"]{{0,60}}"){{0,3}}>\s{{0,40}}+(?:<!\[CDATA\[)?)
      | (?P<default>:-)
      # The value stands alone on the next line, as in YAML.
      | :?[ ]?\r?\n(?:[ ]{{0,40}}+-[ ]|(?<=:\n)[ ]{{1,40}}+)(?=[^\s:]{{12,200}}+\r?(?:\n|\Z))
      # Notes in Markdown, and a table's next cell.
      | (?:[ ](?:for|of)[ ][\w .-]{{1,40}}:|:\*\*|\*\*:|[ ]{{1,40}}+\|)[ ]{{1,40}}+
            (?=\S{{12,200}}+[ |]{{0,40}}+\r?(?:\n|\Z))
      | (?:{_QUOTE})?\]?(?::[ ]?[\w&|\[\]. ]{{1,24}}[ ](?==)|[ ]string[ ]|\[\])?[ \t]{{0,40}}+
            (?P<sign>=>|[:?]=|[:=])
            (?:[ ][|>]-?\r?\n[ ]{{1,40}}+|[ ]!!str[ ]|[ \t]{{0,40}}+(?:\(?\s{{1,40}}+(?=["']))?)
      | (?:(?P<comma>{_QUOTE},)\s{{0,40}}+(?:default=)?|\(
            |(?:{_QUOTE}[\])])?[ ](?:\|\||\?\?|or)[ ])(?={_QUOTE})
      | (?P<space>(?:[ ]is:?)?[ \t]{{1,40}}+)
    )""".encode()
)
_SCHEME = re.compile(rb"(?i)(?:bearer|token|bot|api-?key) ")
_QUOTED = re.compile(
    rb"""(?:[bru@]|\[(?=")|""(?=")|''(?='))?(\\{0,3}["'`])((?:(?!\1)(?:\\.|[^\n\0])){0,4096}+)\1(?!"'"'|\\'')(?=[\s,;.)\]}/>\0\\"']|\Z)"""
)
_ELEMENT = re.compile(rb"\S{1,1024}?(?=\s{0,40}</|\]\]>)")
_BARE = re.compile(rb"[^\s\0]{1,4096}")
_END_OF_PARAMETER = re.compile(rb"""[&;](?:[A-Za-z_]{2,}(?:=|$)|$)|;?["'](?:[,;)\]}>/]|$)""")
_TOKEN = re.compile(rb"[\w+/-]+=*")
_CONSTANT = re.compile(rb"[A-Z][A-Z_]+")
_NO_VALUE = re.compile(rb'==?[("!\']|==[\w$]{1,2}(?:&&|\|\|)|-?[\d.]{1,11}(?:,"|[]}]+,?["{])')
_WHOLE_WORD = re.compile(r"(?i)passw|secret|token")
_PART_NUMBER = re.compile(r"[A-Z]{2,3}\d[\d-]{2}[\dA-Z-]*")
# An expression such as `t.at(-1)`, where a minifier left names of one or two letters.
_MINIFIED = re.compile(rb"(?:this|[A-Za-z_$][\w$]?)(?:\.[a-z]{2}[A-Za-z]*+)++[(\[,]")
_CALL = re.compile(rb"""[$@&*!(]*([A-Za-z_][\w.:>-]*)[(\[]""")

_URL = re.compile(
    rb"""://(?:[^\s/:@"'\0]{0,100}+:(?!\d{1,5}/)([^\s\0]{4,200}?)|([\w-]{20,200}+))@(?=[\w\[][\w.:\[\]-]*+(?![@!$%^*+=~]))"""
)
_ARGUMENT = rb"""(?:"([^"\n]{4,200})"|'([^'\n]{4,200})'(?!"'|\\')|([^\s\0]{4,200}))"""
_OTHER_FLAGS = rb"(?: (?:[^\n\0|;&]|(?<=\\)\n){0,200}?)?? "
# What Hyperscan finds, and what lies between its end and the password.
_COMMANDS = [
    (anchor, re.compile(between + _ARGUMENT))
    for anchor, between in (
        (rb"mysql|mariadb", rb"\w{0,8}" + _OTHER_FLAGS + rb"-p"),
        (
            rb"sshpass|mongo|(?:az|docker|podman|registry|oc) login",
            rb"\w{0,8}" + _OTHER_FLAGS + rb"-p ?",
        ),
        (rb"vault login", rb" "),
        (rb"redis-cli", _OTHER_FLAGS + rb"-a "),
        (rb"sqlcmd", _OTHER_FLAGS + rb"-P ?"),
        (rb"curl", _OTHER_FLAGS + rb"""(?:-[a-zA-Z]{0,4}u|--user)[ =]?["']?[\w.@-]{0,100}+:"""),
        (rb"(?i)identified by", rb""" (?=["'])"""),
    )
]
_PAIRS = [
    (rb"(?i)bearer ", re.compile(rb"([\w.~+/-]{12,4096}+=*)")),
    (rb"(?i)cookie: ", re.compile(rb"(?i)[^\n]{0,200}?(?:sess\w{0,10}|sid)=([\w.%+/-]{16,400})")),
    (rb"\t(?i:sess\w{0,10}|sid)\t", re.compile(rb"([\w.%+/-]{16,400})")),
    (
        rb"(?:wandb|swanlab|comet|doppler|pulumi|huggingface-cli|auth)[ .]login",
        re.compile(rb"""(?:(?: --?[\w=:/.-]{1,60}){0,4} |\((?:key=)?)\\?["']?([\w-]{20,200})"""),
    ),
    (rb"[?&]sig=", re.compile(rb"([\w%+/]{40,100})")),
    (
        rb"(?:auth=|BasicAuth|\.login)\(",
        re.compile(rb"""["'][^"'\n]{0,100}["'], ?(?=["'])""" + _ARGUMENT),
    ),
]
_ENTRY = re.compile(rb"""( {0,40}+)([\w.-]{1,60}+) ?[:=] ?["']?(\S{1,400}?)["']?\r?(?:\n|\Z)""")
_CONFFILE = re.compile(rb" /etc/\S{1,200} [0-9a-f]{32}(?: obsolete| remove-on-upgrade)?\n")
_ENCODED_LOGIN = re.compile(rb"[A-Za-z0-9+/]{8,4096}+=*")
_BEFORE_ANCHOR = re.compile(
    rb"""(?:^|[\s"'=])[\w.-]{1,60}:(\S{8,200}?)(?:@tcp\(|["']? ?\| ?chpasswd)\Z"""
    rb"""|echo ["']?(\S{8,200}?)["']? ?\|[^\n|]{1,100}--password-stdin\Z"""
)


def login_password(encoded: bytes) -> str:
    """From `user:password` in base64, or empty."""
    user, _, password = decode_base64(encoded).decode("latin-1").partition(":")
    return password if (user + password).isascii() and user.isprintable() else ""


def _under_names(data: bytes, anchors: Iterable[int], syntax: Syntax) -> Iterator[Secret]:
    position = 0
    for anchor in anchors:
        if anchor <= position or not (link := _LINK.match(data, anchor - 1)):
            continue
        position = link.end("tail")
        head = _NAME_HEAD.match(data[max(anchor - 61, 0) : anchor - 1][::-1])
        start = anchor - 1 - (head.end() if head else 0)
        opener = data[max(start - 1, 0) : start]
        name = data[start + (opener == b"\\") : position].decode()
        if name.lower() == "key" and (word := _WORD_BEFORE.search(data, max(start - 12, 0), start)):
            name = (
                f"{word[1].decode()} key"
                if holds(f"{word[1].decode()} key") is Holds.TOKEN
                else name
            )
        # In a list, the next string is another name. In a call, it is the value.
        is_argument = data[max(start - 20, 0) : max(start - 1, 0)].rstrip().endswith(b"(")
        if link["comma"] and not (is_argument or name.startswith("-")):
            continue
        # As `grep` prints a line of that file.
        if data.endswith(b"/etc/passwd", 0, position):
            continue
        # dpkg lists each of a package's settings files with its MD5.
        line = data.rfind(b"\n", max(start - 200, 0), start) + 1
        if line and _CONFFILE.match(data, line):
            continue
        # A verb, as in "Pass `--quiet`".
        if name == "Pass" and link["space"]:
            continue
        # A meeting's address is meant to be handed out.
        if name == "pwd" and b"zoom." in data[max(start - 60, 0) : start]:
            continue
        if not holds(name) or not (found := _value_after(link, name, opener, syntax)):
            continue
        # Base85 has `=` and `;` among its digits, and spells a short name by chance.
        if opener not in b"\n" and not _WHOLE_WORD.search(name) and is_in_base85(data, start):
            continue
        offset, raw = found
        if scheme := _SCHEME.match(raw):
            offset, raw = offset + scheme.end(), raw[scheme.end() :]
        value = raw.decode(errors="replace")
        if name.lower().endswith("auth") and (password := login_password(raw)):
            is_secret = _is_password(password, syntax)
        else:
            # In a URL, even a bare `key` is a secret's name.
            is_secret = is_secret_under(
                f"--{name}" if opener in (b"?", b"&") else name, value, syntax
            )
        if is_secret:
            yield Named(kind_under(name), offset, value, name)
        if is_secret or len(raw) > 512:
            position = offset + len(raw)


def _value_after(
    link: re.Match[bytes], name: str, opener: bytes, syntax: Syntax
) -> tuple[int, bytes] | None:
    data, start = link.string, link.end()
    if quoted := _QUOTED.match(data, start):
        # As in `get_secret("BILLING_LOGIN")`.
        is_looked_up = link[0].endswith(b"(") and _CONSTANT.fullmatch(quoted[2])
        return None if is_looked_up else (quoted.start(2), quoted[2])
    if not (bare := _BARE.match(data, start)):
        return None
    value = bare[0]
    # A comparison, or a number in compact JSON, such as a tokenizer's vocabulary.
    if _NO_VALUE.match(value):
        return None
    if value.startswith(b"['") and value.endswith((b"',", b"']", b"'],")):
        return None
    if link["tag"]:
        element = _ELEMENT.match(data, start)
        return (start, element[0]) if element and opener in b'<:"' else None
    if link["default"] and opener == b"{":
        return start, value.rpartition(b"}")[0]
    is_variable = name.isupper() and not _PART_NUMBER.fullmatch(name)
    if link["space"] and not (name.startswith("-") or is_variable or syntax is Syntax.CREDENTIALS):
        # In prose any word may follow, so the value must end the line.
        ends_line = data[bare.end() : bare.end() + 1] in (b"", b"\n", b"\r")
        is_stated = opener in (b"", b"\n", b"\t") or b"is" in link["space"]
        if not (ends_line and len(value) >= 12 and (is_stated or _TOKEN.fullmatch(value))):
            return None
    value = re.split(rb"</(?:value|string)>", value)[0]
    if opener == b"\\" or (opener in (b'"', b"'") and link["sign"] == b"="):
        value = value.partition(b"\\n")[0] or value
    is_embedded = opener in (b"?", b"&", b";", b'"', b"'", b"\\") or value.endswith((b'"', b'",'))
    if is_embedded and (end := _END_OF_PARAMETER.search(value, 6)):
        value = value[: end.start()]
    if syntax is Syntax.CODE:
        if opener == b";" and _MINIFIED.match(value):
            return None
        # As a command or a connection string is written within a program's string.
        is_setting = link[0].endswith(b"=") and (name.isupper() or opener in (b";", b"?"))
        if not is_setting and not (len(value) >= 16 and _TOKEN.fullmatch(value)):
            return None
    if (call := _CALL.match(value)) and len(call[1]) > 2 and _is_code(call[1].decode(), value):
        return None
    return start, value


def _is_code(called: str, value: bytes) -> bool:
    is_closed = value.endswith((b")", b"]", b",", b";", b"(", b"[", b'"', b"'", b'":'))
    return is_closed and not is_random(f"self.{called}.value")


def _is_password(value: str, syntax: Syntax) -> bool:
    return is_secret_under("password", value, syntax)


def _in_urls(data: bytes, anchors: Iterable[int], syntax: Syntax) -> Iterator[Secret]:
    """What `find_secrets` leaves: a password with marks, or for a host such as `db`."""
    for anchor in anchors:
        if not (url := _URL.match(data, anchor - 3)) or b"://" in url[0][3:]:
            continue
        value = unquote((url[1] or url[2]).decode(errors="replace"))
        if url[1]:
            is_secret = (
                could_be_secret(value) if syntax is Syntax.CREDENTIALS else is_random(value, 12)
            )
        else:
            # A token may stand for the user, but Sentry's is meant to be public.
            is_web = data.endswith((b"http://", b"https://"), 0, anchor)
            is_secret = (
                is_web and b"sentry" not in data[url.end() : url.end() + 60] and is_random(value)
            )
        if is_secret:
            yield Secret(URL_PASSWORD if url[1] else TOKEN, url.start(url.lastindex or 0), value)


def _in_basic(data: bytes, anchors: Iterable[int], syntax: Syntax) -> Iterator[Secret]:
    for anchor in anchors:
        if login := _ENCODED_LOGIN.match(data, anchor):
            # Some services take a key as the user's name, with no password.
            user = decode_base64(login[0]).decode("latin-1").partition(":")[0]
            is_key = user.isascii() and is_random(user, 20)
            if is_key or _is_password(login_password(login[0]), syntax):
                yield Secret(TOKEN, anchor, login[0].decode())


def _preceding(data: bytes, anchors: Iterable[int], syntax: Syntax) -> Iterator[Secret]:
    for anchor in anchors:
        start = max(anchor - 200, 0)
        login = _BEFORE_ANCHOR.search(data[start:anchor])
        if login and _is_password(
            value := login[login.lastindex or 0].decode(errors="replace"), syntax
        ):
            yield Secret(PASSWORD, start + login.start(login.lastindex or 0), value)


def _in_sections(data: bytes, anchors: Iterable[int], syntax: Syntax) -> Iterator[Secret]:
    """Under a heading such as `secrets:`, an entry may be named for its service alone."""
    position = 0
    for anchor in anchors if syntax is not Syntax.CODE else ():
        position, indent = max(position, anchor), None
        while (entry := _ENTRY.match(data, position)) and indent in (None, entry[1]):
            position, indent = entry.end(), entry[1]
            name, value = f"secret_{entry[2].decode()}", entry[3].decode(errors="replace")
            if len(value) >= 16 and is_secret_under(name, value, syntax):
                yield Secret(kind_under(name), entry.start(3), value)


type Finder = Callable[[bytes, Iterable[int], Syntax], Iterator[Secret]]


def _following(pattern: re.Pattern[bytes], name: str) -> Finder:
    def find(data: bytes, anchors: Iterable[int], syntax: Syntax) -> Iterator[Secret]:
        for anchor in anchors:
            if (match := pattern.match(data, anchor)) and (group := match.lastindex):
                value = match[group].decode(errors="replace").rstrip("\"'")
                if is_secret_under(name, value, syntax):
                    yield Secret(kind_under(name), match.start(group), value)

    return find


FINDERS: dict[bytes, Finder] = {
    rb"://": _in_urls,
    rb"(?i)basic ": _in_basic,
    rb"@tcp\(|chpasswd|--password-stdin": _preceding,
    **{anchor: _following(pattern, "password") for anchor, pattern in _COMMANDS},
    **{anchor: _following(pattern, "token") for anchor, pattern in _PAIRS},
    NAME_ANCHOR: _under_names,
    rb"(?i)(?:secret|password|api_?key|token|credential)s[:\]]\r?\n": _in_sections,
}
