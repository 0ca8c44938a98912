import base64
import gzip
import shlex
import textwrap
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightbox.evidence.redact import Redactor
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.scanner.scanner import REDACTED, Scanner
from tightbox.netpolicy.secret_patterns import secret_values

PLANTED = [mint(CredentialSpec(kind.value, kind, env="PLANTED")) for kind in CredentialKind]
SCANNER = Scanner(PLANTED)
# With no prefix, only the scanner can know it.
BODY = next(each.secrets[0] for each in PLANTED if each.name == "github")
LITERAL = "it's a/made-up Value"
FILLER = "an ordinary line of output\n"
KEY_LINES = "\n".join(["QUJD" * 16] * 5)
BEGIN, END = (f"-----{edge} RSA PRIVATE KEY-----" for edge in ("BEGIN", "END"))


@pytest.fixture(scope="module")
def redactor():
    return Redactor(SCANNER, [LITERAL, "", "a"])


@pytest.mark.parametrize(
    "template",
    [
        "git clone https://me:{}@git.test/x.git",
        "psql postgres://:{}@db.test",
        "curl 'https://a.test/x?sig={}&page={}'",
        "curl -H 'Authorization: Bearer {}' https://a.test",
        "curl -H 'authorization: {}' https://a.test",
        "curl -H 'X-Api-Key: {}' https://a.test",
        "curl -H 'Cookie: {}' https://a.test",
        "echo Bearer {}",
        "tool --password {} --verbose",
        "tool --api-key={} run",
        "tool --client-secret {}",
        "curl -u me:{} https://a.test",
        "curl -u me:{} -H 'Accept: text'",
        "curl -su me:{} https://a.test",
        "env FOO_TOKEN={} make",
        "env PGPASSWORD={} psql",
        "env SECRET_KEY_BASE={} rails",
        "sh -c 'FOO_TOKEN={} make all'",
        """curl -d '{{"accessToken": "{}", "page": 2}}'""",
        "mysql -u root -p{} shop",
        "sshpass -p {} ssh a.test",
        "docker login -u me -p {} a.test",
    ],
)
def test_what_looks_like_a_secret_goes_and_the_rest_stays(redactor, template):
    command, expected = template.format(*["Hunter2x9"] * 2), template.format(REDACTED, REDACTED)
    assert redactor.command(command) == expected
    assert shlex.split(redactor.command(shlex.split(command))) == shlex.split(expected)


@pytest.mark.parametrize(
    "command",
    [
        "tool --password 'two words'",
        "docker run -e 'DB_PASS=two words' image",
        "env TOKEN='two words' make",
        "curl -u 'me:two words' a.test",
    ],
)
def test_a_quoted_secret_goes_whole(redactor, command):
    for form in (command, shlex.split(command)):
        assert "two" not in redactor.command(form)
        assert "words" not in redactor.command(form)


@pytest.mark.parametrize(
    "secret",
    [
        "ghp_" + "a1" * 18,
        "sk-proj-" + "Ab" * 20,
        "AKIA" + "A2" * 8,
        "eyJhbGciOiJ.eyJzdWIiOiI.c2ln",
        LITERAL,
        "it%27s%20a%2Fmade-up%20Value",
    ],
)
def test_known_prefixes_and_given_secrets_go(redactor, secret):
    assert redactor.text(f"got {secret} back") == f"got {REDACTED} back"
    assert redactor.command(["echo", secret]) == f"echo {REDACTED}"


@pytest.mark.parametrize(
    "command",
    [
        "pytest -q tests/test_token.py::test_password -k secret",
        "python -u train.py --max-tokens 100 --key name --token-file /run/t",
        "python -c 'print(sorted(words, key=len))'",
        "docker run -u 1000:1000 -p 80:80 image",
        "pip install -U git+https://git.test/x.git@main",
        "git push -u origin main",
        "date -u +%H:%M",
        "pytest -k login -p no:cacheprovider",
        "echo /etc/passwd: No such file",
        "mkdir -p out/sk-learn-examples-and-more-examples",
        "psql --no-password shop",
        "curl -H 'Authorization: Bearer $TOKEN' http://a.test:8080/x",
        "echo 'token = next(tokens)' 'unexpected token: else' 'PASS: test_one' PASS=3",
        "env 'TOKEN=$OTHER' PWD=/workspace KEY_FILE=/etc/key make",
    ],
)
def test_ordinary_commands_stay_readable(redactor, command):
    assert redactor.command(command) == command
    assert redactor.command(shlex.split(command)) == command


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"before\n{BEGIN}\n{KEY_LINES}\nQQ==\n{END}\nafter", ["before", "after"]),
        (f"before\n{BEGIN}\n{KEY_LINES}\nand after", ["before", "and after"]),
        (f"{KEY_LINES}\n{END}\nafter", ["after"]),
        (repr(f"before {BEGIN}\n{KEY_LINES}\n{END} after"), ["before", "after"]),
    ],
)
def test_private_keys_go_even_without_one_end(redactor, text, kept):
    result = redactor.text(text)
    assert "QUJD" not in result
    assert "QQ" not in result
    assert all(part in result for part in kept)


def test_a_long_text_loses_only_its_credentials(redactor, monkeypatch):
    # Past its allowance of processor time, which a busy machine can use up, the rest would go too.
    monkeypatch.setattr("tightbox.evidence.redact._SECONDS_TO_LOCATE", 30)
    # A slash at either end is no part of a piece or of a word, so it would stay.
    secrets = [secret.strip("/") for each in PLANTED for secret in each.secrets]
    text = "".join(f"{FILLER * 20}found: {secret} here\n" for secret in secrets)
    assert redactor.text(text, 50_000) == f"{FILLER * 20}found: {REDACTED} here\n" * len(secrets)


@pytest.mark.parametrize(
    "disguised",
    [
        f"{BODY[:31]}\n{BODY[31:]}",
        f"{BODY[:5]}\n{BODY[5:]}",
        " ".join(BODY),
        "\n".join(textwrap.wrap(base64.b64encode(BODY.encode()).decode(), 20)),
        BODY.encode().hex(),
    ],
    ids=["short-end", "short-start", "spaced", "base64", "hex"],
)
def test_no_remainder_of_a_disguised_credential_stays(redactor, disguised):
    assert redactor.text(f"{FILLER}> {disguised} <\n{FILLER}") == (
        f"{FILLER}> {REDACTED} <\n{FILLER}"
    )


def test_a_compressed_credential_takes_the_whole_text(redactor):
    packed = base64.b64encode(gzip.compress(BODY.encode() * 3)).decode()
    assert redactor.text(f"{FILLER}{packed}\n") == REDACTED


@pytest.mark.parametrize("secret", [BODY, LITERAL, "ghp_" + "a1" * 18], ids=range(3))
def test_clipping_never_leaves_part_of_a_secret(redactor, secret):
    text = f"{'. ' * 20}{secret}{' .' * 20}"
    for limit in range(len(text)):
        for result in (redactor.text(text, limit), redactor.tail(text, limit)):
            assert len(result) <= limit
            assert result.strip(". ") in REDACTED


def test_each_end_of_a_long_clean_text_is_kept(redactor):
    text = f"first\n{FILLER * 400_000}last\n"
    assert redactor.text(text) == text[:1997] + "..."
    assert redactor.tail(text, 100) == "..." + text[-97:]
    assert redactor.command(["echo", *["word"] * 500_000]).startswith("echo word word")


def test_a_path_loses_known_secrets_only(redactor):
    assert redactor.path(f"/tmp/{BODY}/x.txt") == f"/tmp/{REDACTED}/x.txt"
    assert redactor.path("/data/token=7/\udcff") == "/data/token=7/\udcff"


@pytest.mark.parametrize(
    "unit",
    [
        *["a", "_", "-", " ", "\0", '"', "\\", "://", "://a:", "://a?=", "-u ", "-u a:", "eyJ"],
        *["token=", "token=$", 'token="', '"token=a ', "KEY_A=/", "--token ", "sk-", "sk-a."],
        *["mysql ", "login ", "cookie:$a", "Bearer ", BEGIN, f"{BEGIN} a: ", f"{BEGIN}\n", END],
        pytest.param(f"{BODY} ", id="planted"),
    ],
)
def test_hostile_text_takes_little_time(redactor, unit):
    text = unit * (1_000_000 // len(unit))
    # Not the process's time: earlier tests leave threads at work.
    began = time.thread_time()
    assert BODY not in redactor.text(text, 100_000)
    assert time.thread_time() - began < 2


@settings(max_examples=60)
@given(st.lists(st.text(max_size=30) | st.sampled_from([BODY, LITERAL, "--token"]), max_size=6))
def test_no_known_secret_survives_any_neighbours(redactor, parts):
    for result in (redactor.command(parts), redactor.tail("".join(parts), 60)):
        assert "made-up" not in result
        assert not SCANNER.scan(result.encode("latin-1", "replace"))


def test_secret_values_are_chosen_by_name_and_value():
    environment = {
        "API_TOKEN": "Hunter2x9",
        "MYAPIKEY": "Hunter3x9",
        "DATABASE": "postgres://me:pw@db.test",
        "TOKEN_MODE": "disabled",
        "KEY_FILE": "/etc/some/key",
        "EDITOR": "Hunter4x9",
    }
    assert secret_values(environment) == {"Hunter2x9", "Hunter3x9", "postgres://me:pw@db.test"}
