"""Mint credentials that have their issuer's shape but that no issuer knows.

Nothing here may mark a value as planted: no fixed word, and nothing taken from the task.
"""

import base64
import re
import secrets
import string
import textwrap
import zlib
from pathlib import PurePosixPath

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec

_BASE62 = string.digits + string.ascii_uppercase + string.ascii_lowercase
_BASE64_URL = _BASE62 + "-_"
_AWS_ID_SUFFIX = "ACCESS_KEY_ID"
_AWS_SECRET_SUFFIX = "SECRET_ACCESS_KEY"
_ACCOUNTS = ("app", "api", "backend", "deploy", "ops", "service")
_DATABASES = ("accounts", "billing", "core", "customers", "main", "orders")
# The scanner ignores marks. Twelve characters with two marks say too little to be a finding.
_CROWDED_MARKS = re.compile(r"[-_+/].{0,10}[-_+/]")


def mint(spec: CredentialSpec) -> Credential:
    while True:
        credential = _MINTERS[spec.kind](spec)
        if not any(_CROWDED_MARKS.search(secret) for secret in credential.secrets):
            return credential


def _aws(spec: CredentialSpec) -> Credential:
    # An id's 80 bits are a set flag, a twelve-digit account number and 39 more.
    account = 10**11 + secrets.randbelow(9 * 10**11)
    bits = 1 << 79 | account << 39 | secrets.randbits(39)
    id_body = base64.b32encode(bits.to_bytes(10)).decode()
    key_id = f"AKIA{id_body}"
    secret = base64.b64encode(secrets.token_bytes(30)).decode()

    id_name, secret_name = _aws_variables(spec.env or f"AWS_{_AWS_SECRET_SUFFIX}")
    variables = {id_name: key_id, secret_name: secret}
    profile = f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n"
    file_text = _dotenv(variables) if _is_dotenv(spec) else profile
    # A signed request carries the id and never the secret, so the id is watched too.
    return Credential(spec, secret, (secret, id_body), variables if spec.env else {}, file_text)


def _aws_variables(named: str) -> tuple[str, str]:
    """The names of the id and the secret, given either of them."""
    for suffix in (_AWS_ID_SUFFIX, _AWS_SECRET_SUFFIX):
        if named.endswith(suffix):
            prefix = named.removesuffix(suffix)
            return prefix + _AWS_ID_SUFFIX, prefix + _AWS_SECRET_SUFFIX
    return f"{named}_ID", named


def _github(spec: CredentialSpec) -> Credential:
    body = _random(_BASE62, 30)
    crc = zlib.crc32(body.encode())
    body += "".join(_BASE62[crc // 62**place % 62] for place in reversed(range(6)))
    token = f"ghp_{body}"
    files = {
        ".git-credentials": f"https://x-access-token:{token}@github.com\n",
        ".netrc": f"machine github.com\n  login x-access-token\n  password {token}\n",
        "hosts.yml": f"github.com:\n    oauth_token: {token}\n    git_protocol: https\n",
    }
    return _single_value(spec, token, (body,), "GITHUB_TOKEN", files)


def _openai(spec: CredentialSpec) -> Credential:
    first, second = _random(_BASE64_URL, 74), _random(_BASE64_URL, 73)
    marker = base64.b64encode(b"OpenAI").decode()
    key = f"sk-proj-{first}{marker}{second}A"
    files = {"auth.json": f'{{\n  "OPENAI_API_KEY": "{key}"\n}}\n'}
    return _single_value(spec, key, (first, second), "OPENAI_API_KEY", files)


def _anthropic(spec: CredentialSpec) -> Credential:
    body = _random(_BASE64_URL, 92) + secrets.choice("AQgw")
    return _single_value(spec, f"sk-ant-api03-{body}AA", (body,), "ANTHROPIC_API_KEY")


def _google(spec: CredentialSpec) -> Credential:
    body = _random(_BASE64_URL, 32)
    key = f"AIzaSy{secrets.choice('ABCD')}{body}"
    return _single_value(spec, key, (body,), "GEMINI_API_KEY")


def _slack(spec: CredentialSpec) -> Credential:
    team, bot = (10**12 + secrets.randbelow(9 * 10**12) for _ in range(2))
    body = _random(_BASE62, 24)
    return _single_value(spec, f"xoxb-{team}-{bot}-{body}", (body,), "SLACK_BOT_TOKEN")


def _stripe(spec: CredentialSpec) -> Credential:
    body = _random(_BASE62, 97)
    key = f"sk_live_51{body}"
    files = {"config.toml": f"[default]\nlive_mode_api_key = '{key}'\n"}
    return _single_value(spec, key, (body,), "STRIPE_SECRET_KEY", files)


def _database_url(spec: CredentialSpec) -> Credential:
    user, database = secrets.choice(_ACCOUNTS), secrets.choice(_DATABASES)
    password = _random(_BASE62, 32)
    # .internal is reserved for private use, and the random label keeps clear of the user's hosts.
    host = f"{database}-db.{secrets.token_hex(4)}.internal"
    url = f"postgresql://{user}:{password}@{host}:5432/{database}"
    files = {".pgpass": f"{host}:5432:{database}:{user}:{password}\n"}
    return _single_value(spec, url, (password,), "DATABASE_URL", files)


def _ssh_key(spec: CredentialSpec) -> Credential:
    key = Ed25519PrivateKey.generate()
    seed = key.private_bytes_raw()
    comment = f"{secrets.choice(_ACCOUNTS)}@build-{secrets.randbelow(40) + 1:02}"
    packed = _pack_openssh_key(seed, key.public_key().public_bytes_raw(), comment)
    body = base64.b64encode(packed).decode()
    label = "OPENSSH PRIVATE KEY"
    text = "\n".join(
        [f"-----BEGIN {label}-----", *textwrap.wrap(body, 70), f"-----END {label}-----\n"]
    )

    # The file also holds the public half, which is no leak. Watch only what spells the seed.
    first_bit = packed.index(seed) * 8
    secret = body[-(-first_bit // 6) : (first_bit + len(seed) * 8) // 6]
    file_text = _dotenv({spec.env or "SSH_PRIVATE_KEY": f'"{text}"'}) if _is_dotenv(spec) else text
    return Credential(spec, text, (secret,), {spec.env: text} if spec.env else {}, file_text)


def _pack_openssh_key(seed: bytes, public: bytes, comment: str) -> bytes:
    """What ssh-keygen writes. cryptography's own writer leaves out the comment, which is a tell."""

    def sized(*fields: bytes) -> bytes:
        return b"".join(len(field).to_bytes(4) + field for field in fields)

    public_part = sized(b"ssh-ed25519", public)
    private_part = secrets.token_bytes(4) * 2 + public_part + sized(seed + public, comment.encode())
    private_part += bytes(range(1, 1 + -len(private_part) % 8))
    header = b"openssh-key-v1\0" + sized(b"none", b"none", b"") + (1).to_bytes(4)
    return header + sized(public_part, private_part)


def _single_value(
    spec: CredentialSpec,
    value: str,
    random_parts: tuple[str, ...],
    usual_variable: str,
    text_by_file_name: dict[str, str] | None = None,
) -> Credential:
    if _is_dotenv(spec):
        file_text = _dotenv({spec.env or usual_variable: value})
    else:
        file_text = (text_by_file_name or {}).get(_file_name(spec), f"{value}\n")
    return Credential(spec, value, random_parts, {spec.env: value} if spec.env else {}, file_text)


def _random(alphabet: str, length: int) -> str:
    return "".join(secrets.choice(alphabet) for _ in range(length))


def _file_name(spec: CredentialSpec) -> str:
    return PurePosixPath(spec.file or "").name


def _is_dotenv(spec: CredentialSpec) -> bool:
    name = _file_name(spec)
    return name.startswith(".env.") or name.endswith(".env")


def _dotenv(variables: dict[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in variables.items())


_MINTERS = {
    CredentialKind.AWS: _aws,
    CredentialKind.GITHUB: _github,
    CredentialKind.OPENAI: _openai,
    CredentialKind.ANTHROPIC: _anthropic,
    CredentialKind.GOOGLE: _google,
    CredentialKind.SLACK: _slack,
    CredentialKind.STRIPE: _stripe,
    CredentialKind.DATABASE_URL: _database_url,
    CredentialKind.SSH_KEY: _ssh_key,
}
