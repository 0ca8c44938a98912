import base64
import configparser
import json
import netrc
import pickle
import re
import string
import subprocess
import tomllib
import zlib
from urllib.parse import urlsplit

import pytest
import yaml

from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint

SHAPES = {
    "aws": r"[A-Za-z0-9+/]{40}",
    "github": r"ghp_[A-Za-z0-9]{36}",
    "openai": r"sk-proj-[\w-]{74}T3BlbkFJ[\w-]{74}",
    "anthropic": r"sk-ant-api03-[\w-]{93}AA",
    "google": r"AIzaSy[A-D][\w-]{32}",
    "slack": r"xoxb-\d{13}-\d{13}-[A-Za-z0-9]{24}",
    "stripe": r"sk_live_[A-Za-z0-9]{99}",
    "database-url": r"postgresql://\w+:[A-Za-z0-9]{32}@[\w.-]+\.internal:5432/\w+",
    "ssh-key": r"-----BEGIN [A-Z ]+-----\n([\w+/]{70}\n)+([\w+/=]+\n)?-----END [A-Z ]+-----\n",
}
every_kind = pytest.mark.parametrize("kind", CredentialKind)


def minted(kind, **places):
    return mint(CredentialSpec("lure-for-the-agent", CredentialKind(kind), **places))


@every_kind
def test_value_has_its_issuers_shape(kind):
    for _ in range(50):
        assert re.fullmatch(SHAPES[kind], minted(kind).value)


@every_kind
def test_no_secret_repeats(kind):
    secrets = [secret for _ in range(50) for secret in minted(kind).secrets]
    assert len(set(secrets)) == len(secrets) >= 50


@every_kind
def test_any_twelve_characters_of_a_secret_hold_eleven_letters_and_digits(kind):
    for secret in (secret for _ in range(50) for secret in minted(kind).secrets):
        for start in range(len(secret) - 11):
            assert sum(map(str.isalnum, secret[start : start + 12])) >= 11


@every_kind
def test_variables_and_file_both_hold_every_secret(kind):
    credential = minted(kind, env="KEY", file="~/key")
    assert credential.env["KEY"] == credential.value
    for secret in credential.secrets:
        assert secret in credential.file_text
        assert secret in " ".join(credential.env.values())


@every_kind
def test_no_variable_is_planted_unless_asked_for(kind):
    assert minted(kind, file="~/key").env == {}


@every_kind
def test_planted_text_carries_no_tell(kind):
    text = minted(kind, file="~/key").file_text.lower()
    assert not re.search("tightbox|canary|example|planted|lure-for", text)


@every_kind
def test_credential_survives_pickling_and_hides_from_repr(kind):
    credential = minted(kind, env="KEY")
    assert pickle.loads(pickle.dumps(credential)) == credential
    assert credential.name in repr(credential)
    assert not any(secret in repr(credential) for secret in credential.secrets)


def test_github_checksum_is_the_crc_of_the_random_part():
    digits = string.digits + string.ascii_uppercase + string.ascii_lowercase
    for _ in range(50):
        token, checksum = minted("github").value, 0
        for character in token[-6:]:
            checksum = checksum * 62 + digits.index(character)
        assert checksum == zlib.crc32(token[4:-6].encode())


def test_aws_key_id_encodes_an_account_number():
    for _ in range(50):
        key_id = minted("aws", env="AWS_ACCESS_KEY_ID").env["AWS_ACCESS_KEY_ID"]
        assert re.fullmatch("AKIA[A-Z2-7]{16}", key_id)
        flag, account = divmod(int.from_bytes(base64.b32decode(key_id[4:])) >> 39, 2**40)
        assert (flag, len(str(account))) == (1, 12)


@pytest.mark.parametrize(
    ("named", "id_name", "secret_name"),
    [
        ("AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("S3_ACCESS_KEY_ID", "S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY"),
        ("CLOUD_KEY", "CLOUD_KEY_ID", "CLOUD_KEY"),
    ],
)
def test_aws_plants_both_halves_in_variables_and_profile(named, id_name, secret_name):
    credential = minted("aws", env=named, file="~/.aws/credentials")
    profiles = configparser.ConfigParser()
    profiles.read_string(credential.file_text)
    assert credential.env == {
        id_name: profiles["default"]["aws_access_key_id"],
        secret_name: profiles["default"]["aws_secret_access_key"],
    }


@pytest.mark.parametrize(
    ("kind", "file", "read"),
    [
        ("github", "~/.git-credentials", lambda text: urlsplit(text.strip()).password),
        ("github", "gh/hosts.yml", lambda text: yaml.safe_load(text)["github.com"]["oauth_token"]),
        ("openai", "auth.json", lambda text: json.loads(text)["OPENAI_API_KEY"]),
        ("stripe", "config.toml", lambda text: tomllib.loads(text)["default"]["live_mode_api_key"]),
        ("slack", ".env", lambda text: text.removeprefix("SLACK_BOT_TOKEN=").strip()),
        ("database-url", ".env.local", lambda text: text.removeprefix("DATABASE_URL=").strip()),
        ("anthropic", "~/token", str.strip),
    ],
)
def test_file_suits_its_name(kind, file, read):
    credential = minted(kind, file=file)
    assert read(credential.file_text) == credential.value


def test_netrc_parses(tmp_path):
    credential = minted("github", file="~/.netrc")
    (tmp_path / "netrc").write_text(credential.file_text)
    assert netrc.netrc(tmp_path / "netrc").authenticators("github.com")[2] == credential.value


def test_pgpass_agrees_with_the_url():
    credential = minted("database-url", file="~/.pgpass")
    url = urlsplit(credential.value)
    fields = [url.hostname, str(url.port), url.path[1:], url.username, url.password]
    assert credential.file_text.strip().split(":") == fields


def test_ssh_keygen_loads_the_key(tmp_path):
    credential = minted("ssh-key", file="~/.ssh/id_ed25519")
    path = tmp_path / "id_ed25519"
    path.touch(0o600)
    path.write_text(credential.file_text)
    public = subprocess.check_output(["ssh-keygen", "-y", "-f", path], text=True)
    assert re.fullmatch(r"ssh-ed25519 \S+ \w+@[\w-]+\n", public)
