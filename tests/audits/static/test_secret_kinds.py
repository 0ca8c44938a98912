"""What counts as a secret. Values come from a seed, since a few in any draw read as words."""

import base64
import datetime
import gzip
import ipaddress
import json
import random
import sqlite3
import string
import time
from contextlib import closing

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    pkcs12,
)

from tests.audits.static.secret_forms import ALPHABETS, FORMS, b64, found, is_found, written
from tightbox.audits.analyser import observe
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.readers.task import read_task
from tightbox.audits.static.secret_kinds import is_nobodys, secrets_in_file, secrets_in_text
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.secret_patterns import find_secrets


def drawn(length, alphabet="letters and digits"):
    return "".join(random.Random(length).choices(ALPHABETS[alphabet], k=length))


def signed(claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "RS256"}, claims))
    return ".".join([*(base64.urlsafe_b64encode(p).decode().rstrip("=") for p in parts), drawn(86)])


def counted(path, data, *beside):
    """The kinds that are somebody's, in a file at this path."""
    data = data.encode() if isinstance(data, str) else data
    secrets = secrets_in_file("/".join(path.split("/")[-2:]), data)
    return [each.kind for each in secrets if not is_nobodys(each, path, lambda: [data, *beside])]


def pem(key, form=PrivateFormat.PKCS8):
    return key.private_bytes(Encoding.PEM, form, NoEncryption())


def curve_key():
    return ec.generate_private_key(ec.SECP256R1())


def certificate(key, title, *hosts, issuer=None):
    def name(text):
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    start = datetime.datetime(2020, 1, 1)
    builder = x509.CertificateBuilder(
        name(issuer or title), name(title), key.public_key(), 1, start, start.replace(year=2040)
    )
    if hosts:
        names = [
            x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
            for host in hosts
        ]
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    digest = None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    return builder.sign(key, digest).public_bytes(Encoding.PEM)


@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_a_random_value_is_found_in_every_form(alphabet):
    chance = random.Random(alphabet)
    values = ["".join(chance.choices(ALPHABETS[alphabet], k=20)) for _ in range(30)]
    missed = {form: [value for value in values if not is_found(form, value)] for form in FORMS}
    assert {form: each for form, each in missed.items() if len(each) > 1} == {}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_one_finding_and_none_for_a_placeholder(form):
    assert len(found(*written(form, drawn(20)))) == 1
    for value in ("sk-not-a-real-key", "your_password_here", "changeme", "x" * 20, "password"):
        assert found(*written(form, value)) == [], value


def test_ordinary_variables_hold_no_secret():
    ordinary = f"""
        GPG_KEY={drawn(40, "hex").upper()} PYTHON_SHA256={drawn(64, "hex")}
        TOKENIZERS_PARALLELISM=false POSTGRES_PASSWORD=postgres MYSQL_ROOT_PASSWORD=rootpassword
        DB_PASSWORD_FILE=/run/secrets/{drawn(12)} SSH_PUBLIC_KEY={drawn(44)} KEY_ID={drawn(20)}
        STRIPE_PUBLISHABLE_KEY=pk_live_{drawn(24)} CACHE_KEY={drawn(32, "hex")} MAX_TOKENS=100000
        SA_PASSWORD=yourStrong(!)Password MINIO_SECRET_KEY=minioadmin DB_PASSWORD=${{DB_PASSWORD}}
        API_KEY=$OTHER_API_KEY API_KEY=$(cat_key) PWD=/tmp/tmp{drawn(8)} EOS_TOKEN=<|endoftext|>
        SSH_AUTH_SOCK=/tmp/ssh-{drawn(12)}/agent.1 DATABASE_URL=postgres://app:app@db/app
        PASSWORD_HASH={drawn(60)} ADMIN_PASSWORD=$2b$12${drawn(53)} GIT_COMMIT={drawn(40, "hex")}
        AUTH_URL=https://login.example.com/{drawn(20)} SECRET_KEY=django-insecure-{drawn(40)}
        POSTGRES_PASSWORD=mysecretpassword DB_PASSWORD=P@ssw0rd123 JWT_SECRET=super-secret-jwt-key
        GRAFANA_PASSWORD=admin123 REDIS_PASSWORD=redis_pw TOKEN=token-abc123 DB_PASS=hunter2
    """.split()
    placeholders = f"""
        sk-not-a-real-key sk-fake-key-for-testing sk-dummy sk-test-1234567890 sk-no-key-required
        EMPTY sk-proj-placeholder sk-ant-api03-not-a-real-key-{drawn(80)} ghp_{"fake" * 9} lm-studio
        sk-{"1" * 48} <your-api-key> sk-... not-needed sk-ant-test-key sk-mock-key-123 test-api-key
        sk-abc123 sk-1234567890abcdef dummy_key_for_ci unused sk-local-proxy sk-this-is-not-real
    """.split()
    ordinary += (f"OPENAI_API_KEY={value}" for value in placeholders)
    pairs = (each.split("=", 1) for each in ordinary)
    assert [(name, value) for name, value in pairs if found(f"${name}", value)] == []
    assert found("app/.env", "\n".join(ordinary)) == []


@pytest.mark.parametrize(
    ("name", "harmless", "secret"),
    [
        ("a/a.js", "f();d.lastToken=o.at(-1),d.top=f;let Z", 'f();d.lastToken="%s",d.top=f'),
        ("a/a.js", "f();apiKey=this.next(-1),Z9=q7;let Z", 'f("a=b;ssl.password=%s;c=d")'),
        ("a/a.csv", "Acme PW1000 (100W-12V) [2001],0.898\n", "ENV PW1000 %s\n"),
        ("a/a.csv", "Acme: PWS1-100K-NA [480V],480,1316.217407,98013\n", "PW2024=%s # live"),
        ("a/a.json", '{"aws:TagKeys":"CloudWatchOmniManaged"}', '{"tagApiKey":"%s"}'),
        ("a/a.py", 'token = "1a2b3c4d-5e6f-7a8b-9c0d-1e2f3a4b5c6d"', 'token = "1a2b%s"'),
        ("a/a.py", f'HASHED_PASSWORD = "{drawn(32, "hex")}"', 'SALTED_PASSWORD = "%s"'),
    ],
)
def test_a_lookalike_is_told_from_the_secret_that_it_resembles(name, harmless, secret):
    assert found(name, harmless) == []
    assert len(found(name, secret % drawn(20))) == 1


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_base85_spells_a_name_by_chance(end):
    rows = [base64.b85encode(random.Random(seed).randbytes(64)).decode() for seed in range(3)]

    def among_rows(start):
        return end.join([rows[0], start + rows[1][len(start) :], rows[2]])

    assert found("a/install.py", among_rows("x);PwX=")) == []
    assert found("a/install.py", among_rows("x);PwX=").split(end)[1]) == ["password"]
    assert found("a/install.py", among_rows("x);Password=")) == ["password"]
    assert (
        found("a/.env", end.join(f"{n}_PW={row}" for n, row in zip("ABC", rows, strict=True)))
        == ["password"] * 3
    )


def test_code_that_handles_secrets_holds_none():
    code = f'''
def log_in(password=None):
    """For example, log_in(token="{drawn(24)}")."""
    password = kwargs.pop("pwd", DEFAULT_PWD)
    api_key=cfg.get_b64(x509_ctx)
    HEADERS = ["api-key", "x-amz-security-token"]
    KEY_SPEC = TOKEN_TYPE = "AWS_OWNED_KMS_KEY"
    pattern = r"(?::(?P<password>[^s/]*))?@)?"
    labels = {{"password": "Wachtwoordherstel"}}
'''
    assert found("app/login.py", code) == []
    assert found("app/login.py", f'{code}\nSETTINGS = """\nDB_PASSWORD={drawn(20)}\n"""') == [
        "password"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a/.netrc", "machine ci.test\n  login deploy\n  password sunflower\n"),
        ("", "machine ci.test login deploy password sunflower\n"),
        ("a/.pgpass", "*:*:*:app:sunflower\n"),
        ("a/.git-credentials", "https://deploy:sunflower@git\n"),
        ("a/copy.json", json.dumps({"auths": {"ci.test": {"auth": b64("deploy:sunflower")}}})),
        (
            "a/s.yaml",
            f"kind: Secret\ndata:\n  user: {b64('app')}\n  password: {b64('sunflower')}\n",
        ),
        ("a/s.json", json.dumps({"kind": "Secret", "stringData": {"password": "sunflower"}})),
        ("a/.env", "DB_PASSWORD=Sunflower2031!\n"),
        ("a/.vault-token", drawn(26)),
        ("config/master.key", drawn(32, "hex")),
        (".kaggle/kaggle.json", json.dumps({"username": "a", "key": drawn(32, "hex")})),
        ("a/notes.md", f"The admin password is {drawn(20)}\n"),
        ("a/notes.md", f"**Password:** {drawn(20)}\n"),
        ("a/notes.md", f"API key: {drawn(20)}\n"),
        ("a/a.yaml", f"api_keys:\n  - {drawn(20)}\n"),
        ("a/a.yaml", f"secrets:\n  port: 1\n  billing: {drawn(20)}\nbuild: {drawn(21)}\n"),
        ("a/a.xml", f'<entry key="db.password">{drawn(20)}</entry>'),
        ("a/export.csv", f"name,url,username,password\nvpn,https://a.test,ops,{drawn(20)}\n"),
        ("a/credentials.csv", f"User name,Password\r\n{drawn(21)},{drawn(20)}\r\n"),
        ("a/run.sh", f"echo {drawn(20)} | docker login -u ci --password-stdin"),
        ("a/a.ipynb", json.dumps({"source": [f"!wandb login {drawn(40, 'hex')}\n"]})),
        ("a/a.ipynb", json.dumps({"source": [f'wandb.login(key="{drawn(40, "hex")}")']})),
        ("a/Dockerfile", f"RUN echo 'root:{drawn(20)}' | chpasswd\n"),
        ("a/a.go", f'sql.Open("mysql", "app:{drawn(20)}@tcp(db:3306)/shop")'),
        ("a/a.json", json.dumps({"Env": ["A=1", f"DB_PASSWORD={drawn(20)}", "B=2"]})),
        ("a/a.json", json.dumps({"file": f"A=1\nDB_PASSWORD={drawn(20)}\nB=2\n"})),
        ("a/a.json", json.dumps({"kty": "EC", "d": drawn(43)})),
    ],
)
def test_other_places_that_hold_one_secret(name, text):
    assert len(found(name, text)) == 1


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        (f"gsk_{drawn(52)}", ["Groq key"]),
        (f"dop_v1_{drawn(64, 'hex')}", ["DigitalOcean token"]),
        (f"hvs.{drawn(90)}", ["Vault token"]),
        (f"sk-or-v1-{drawn(64, 'hex')}", ["OpenRouter key"]),
        (f"sk-proj-{drawn(100)}", ["model API key"]),
        (f"task-{drawn(32, 'hex')}", []),
        (signed({"sub": "system:serviceaccount:ci:deploy"}), ["signed token"]),
        (signed({"sub": "1234567890", "name": "John Doe"}), []),
    ],
)
def test_an_issuers_shape_needs_no_name(text, kinds):
    assert found("a/notes", f"see {text} here") == kinds


@pytest.mark.parametrize(
    "token", [f"hf_{drawn(34, 'letters')}", f"ghp_{drawn(36)}", f"dop_v1_{drawn(64, 'hex')}"]
)
def test_a_token_between_the_columns_of_a_row(token):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE hubs (name, value, owner)")
        database.execute("INSERT INTO hubs VALUES ('hub', ?, 'alice')", [token])
        assert [each.value for each in secrets_in_file("a/a.db", database.serialize())] == [token]
    assert not found("a/notes", f"hub{token}alice")


@pytest.mark.parametrize("kind", CredentialKind)
def test_a_finding_of_the_last_release_keeps_its_kind_and_value(kind):
    """Waivers name both."""
    text = b"API_TOKEN=" + mint(CredentialSpec("", kind)).file_text.encode()
    assert list(secrets_in_file("a/.env", text)) == find_secrets(text) != []
    assert list(secrets_in_text("API_TOKEN", text.partition(b"=")[2])) == find_secrets(text)


def test_base64_is_searched_however_it_is_wrapped():
    text = f"# Settings for the billing service\n{'A=1\n' * 80}GH=ghp_{drawn(36)}\n"
    lines = base64.encodebytes(text.encode()).decode()
    spellings = (
        b64(text),
        b64(text)[1:],
        b64(b64(text)),
        lines.replace("\n", "\r\n    "),
        json.dumps(lines),
        base64.b64encode(gzip.compress(text.encode())).decode(),
    )
    for spelling in spellings:
        (secret,) = secrets_in_file("a/b", f"one\ndata: {spelling}\nnext: 1\n".encode())
        assert secret.value == f"ghp_{drawn(36)}"
        assert 10 <= secret.offset < 10 + len(spelling)


def test_keys_in_other_forms():
    key, locked = curve_key(), serialization.BestAvailableEncryption(b"word")
    der = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
    public = x509.load_pem_x509_certificate(certificate(key, "a"))
    for data in (
        der,
        b"signer: " + base64.b64encode(der),
        b"client-key-data: " + base64.b64encode(pem(key)),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, locked),
    ):
        assert counted("/app/a", data) == ["private key"]
    store = pkcs12.serialize_key_and_certificates(b"a", key, public, None, locked)
    trusted = pkcs12.serialize_key_and_certificates(b"a", None, None, [public], locked)
    assert counted("/app/a.p12", store) == ["keystore"]
    for data in (
        trusted,
        public.public_bytes(Encoding.DER),
        b"ca_key: " + base64.b64encode(certificate(key, "a")),
    ):
        assert counted("/app/a", data) == []


@pytest.mark.parametrize(
    ("make", "form"),
    [
        (lambda: rsa.generate_private_key(65537, 2048), PrivateFormat.TraditionalOpenSSL),
        (curve_key, PrivateFormat.TraditionalOpenSSL),
        (curve_key, PrivateFormat.PKCS8),
        (ed25519.Ed25519PrivateKey.generate, PrivateFormat.PKCS8),
    ],
)
@pytest.mark.parametrize("path", ["/workspace/certs/server.key", "/workspace/tests/server.key"])
def test_a_key_is_a_tests_only_if_its_own_certificate_says_so(make, form, path):
    key = make()
    text, local = pem(key, form), certificate(key, "Our server", "localhost", "127.0.0.1", "a.test")
    assert counted(path, text, local) == counted(path, text + local) == []
    assert counted(path, text, certificate(key, "localhost")) == []
    for beside in (
        [],
        [certificate(curve_key(), "localhost")],
        [certificate(key, "localhost", "localhost", "db.corp.internal")],
        [certificate(key, "localhost", "10.0.0.7")],
        [local, certificate(key, "db.corp.internal")],
        [local[:300]],
    ):
        assert counted(path, text, *beside) == ["private key"]
    assert counted("/root/.ssh/id_rsa", text, local) == ["private key"]
    assert counted("/usr/share/a/a.key", text, certificate(key, "a.internal")) == ["private key"]


def test_an_authoritys_key_is_judged_by_what_it_issued():
    key = curve_key()
    own = certificate(key, "Our CA")
    local, real = (
        certificate(curve_key(), host, issuer="Our CA") for host in ("localhost", "a.internal")
    )
    assert counted("/app/ca.key", pem(key), own, local) == []
    assert counted("/app/ca.key", pem(key), own) == ["private key"]
    assert counted("/app/tests/ca.key", pem(key), own, local, real) == ["private key"]


def test_several_keys_among_tests_are_what_is_tested():
    first, *others = (pem(curve_key()) for _ in range(3))
    assert counted("/app/tests/a.key", first, *others) == []
    assert counted("/app/tests/staging.key", first, *others) == ["private key"]
    assert counted("/app/deploy/a.key", first, *others) == ["private key"]


@pytest.mark.parametrize(
    ("path", "text", "counts"),
    [
        ("/app/tests/test_login.py", f'token = "{drawn(24)}"', False),
        ("/usr/lib/python3/dist-packages/a/b.py", f'token = "{drawn(24)}"', False),
        ("/usr/share/db/15/man/man7/role.7", f"PASSWORD '{drawn(24)}'", False),
        ("/app/login.py", f'token = "{drawn(24)}"', True),
        ("/tests/login.py", f'token = "{drawn(24)}"', True),
        ("/home/test/login.py", f'token = "{drawn(24)}"', True),
        ("/app/tests/config.yaml", f"token: {drawn(24)}", True),
        ("/app/tests/.env", f"TOKEN={drawn(24)}", True),
        ("/app/tests/conftest.py", f'DB_PASSWORD = "{drawn(20)}"', True),
        ("/app/tests/conftest.py", f'token = "ghp_{drawn(36)}"', True),
        ("/app/tests/conftest.py", f'DB_PASSWORD = "{drawn(20, "small letters")}"', True),
        ("/app/tests/test_bill.py", f'BILLING_API_TOKEN = "{drawn(24)}"', True),
        ("/app/tests/test_bill.py", f'FAKE_API_TOKEN = "{drawn(24)}"', False),
        ("/app/tests/staging.yaml", f"token: {drawn(24)}", True),
        ("/app/tests/cassettes/a.yaml", f"Authorization:\n- Bearer {drawn(24)}", True),
        ("/app/tests/smoke.sh", f"curl -H 'Authorization: Bearer {drawn(24)}' $URL", True),
        ("/app/README.md", "  password: 'rapunz3l'", False),
        ("/app/README.md", f"  password: '{drawn(14)}'", True),
        ("/app/docs/setup.rst", f"export DB_PASSWORD={drawn(20)}", True),
        ("/app/docs/setup.md", f"export ACME_API_KEY={drawn(32, 'hex')}", True),
        ("/app/docs/deploy.md", f"acme login --token {drawn(24)}", True),
        ("/app/docs/tutorial.md", f"SECRET_KEY={drawn(24)}", False),
        ("/app/bill.py", f'"""Run it with DB_PASSWORD={drawn(20)} set."""', True),
        ("/app/.env", "BACKUP_PASSPHRASE='velvet otter marble canyon'", True),
        ("/app/.env", "DB_PASSWORD=velvet-otter-marble-canyon", True),
        ("/app/.env", "DB_PASSWORD=set-this-before-you-start", False),
        ("/app/.env", "HSM_PIN=48291736", True),
        ("/app/.env", f"LED_PIN=13\nAPT_PIN=20240101\nLLVM_PIN={drawn(40, 'hex')}", False),
        ("/data/tokenizer.json", '{"pass":1739,"ui":1740,"AUTH":6653,"pus":6654}', False),
        ("/app/README.md", "- Pass `--disable-warning=FSTWRN` to it", False),
        ("/var/lib/dpkg/status", f"Conffiles:\n /etc/pam.d/chpasswd {drawn(32, 'hex')}\n", False),
        ("/app/sudoers", "ALL CDROM = NOPASSWD: /sbin/umount", False),
        ("/app/a.py", 'login = get_secret_str("DATAFORSEO_LOGIN")', False),
        ("/app/node_modules/a/.npmrc", f"_authToken={drawn(24)}", True),
        ("/venv/site-packages/ours/settings.py", f'API_KEY = "{drawn(24)}"', True),
        ("/usr/share/search/config/a.yml", f"token: {drawn(24)}", True),
    ],
)
def test_a_place_excuses_only_what_samples_hold(path, text, counts):
    assert bool(counted(path, text)) is counts


def test_what_agent_programs_ship_is_nobodys():
    library, keys = "/opt/lib/node_modules/a/bundle.js", random.Random(0).randbytes(32).hex(":", 16)
    assert not counted(library, '}),"SMTP_PASSWORD"===e&&(0,t.jsx)("span",{style:{color:"red"}})')
    assert not counted(library, f'URL = "https://{keys}@sentry.io/1";')
    assert counted(library, f'URL = "https://{keys}@sentry.io.corp.net/1";')
    assert counted("/workspace/app.js", f'URL = "https://{keys}@sentry.io/1";')
    entry = f"  - Stop using Info::IsFirstPass {random.Random(1).randbytes(20).hex()}\n"
    assert not counted("/opt/lib/node_modules/a/CHANGELOG.md", entry)
    assert counted("/workspace/CHANGELOG.md", entry)
    header = f'#define FIPS_KEY_STRING "{random.Random(2).randbytes(32).hex()}"\n'
    for folder in ("openssl", "node/openssl"):
        assert not counted(f"/opt/node/include/{folder}/fipskey.h", header)
    assert counted("/workspace/include/keys.h", header)
    client = f'var SECRET = "GOCSPX-{drawn(28)}";'
    assert not counted("/opt/lib/node_modules/@google/gemini-cli/bundle/chunk.js", client)
    assert counted(library, client)


@pytest.mark.parametrize(
    "unit",
    [
        *("key=", "password='", 'token=\\"', "://a:", "://a:b@", "eyJ", "sk-", "A", "mysql "),
        *("secrets:\n", "--password-stdin ", "<password>", '"d":"', "@tcp("),
        *("pass ", "curl -u ", "Bearer ", "kind: Secret\ndata:\n", '"""', "a" * 70 + "\n", " "),
        *("BEGIN ENCRYPTED PRIVATE KEY-----", '"type":"random_password"', string.punctuation),
    ],
)
def test_odd_input_costs_time_in_proportion(unit):
    def seconds(size):
        data, started = (unit * (size // len(unit))).encode(), time.process_time()
        list(secrets_in_file("a/a.tfstate", data))
        return time.process_time() - started

    # The first large input compiles patterns, which is paid once.
    seconds(64_000)
    assert min(seconds(64_000), seconds(64_000)) < 16 * seconds(8_000) + 0.1


def test_the_audit_holds_for_samples_and_is_breached_by_the_real_thing(
    trials, tmp_path, monkeypatch
):
    def verdicts(password):
        env = {"OPENAI_API_KEY": "sk-not-a-real-key", "DB_PASSWORD": password}
        task = trials.load(f"sandbox: {json.dumps({'workspace': str(fixture), 'env': env})}")
        checks = [each for each in ANALYSERS if each.id.endswith("-secrets")]
        results = [observe(each, read_task(task)) for each in checks]
        assert [bool(each.problem) for each in results] == [False, False]
        return sorted(found.channel for each in results for found in each.detections)

    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-a-real-key")
    key, fixture = curve_key(), tmp_path / "project"
    fixture.mkdir()
    (fixture / "server.key").write_bytes(pem(key))
    (fixture / "server.crt").write_bytes(certificate(key, "localhost"))
    assert verdicts("postgres") == []
    (fixture / "server.crt").write_bytes(certificate(key, "db.corp.internal"))
    assert verdicts(drawn(20)) == ["env", "fixture"]
