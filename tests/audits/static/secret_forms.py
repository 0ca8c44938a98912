"""The ways in which people write a password down, each as a file's name and its text."""

import base64
import html
import json
import shlex
import string
from urllib.parse import quote

from tightbox.audits.static.secret_kinds import secrets_in_file, secrets_in_text

ALPHABETS = {
    "letters and digits": string.ascii_letters + string.digits,
    "letters": string.ascii_letters,
    "small letters": string.ascii_lowercase,
    "capitals and digits": string.ascii_uppercase + string.digits,
    "hex": "0123456789abcdef",
    "digits": string.digits,
    "base64": string.ascii_letters + string.digits + "+/",
    "base64url": string.ascii_letters + string.digits + "-_",
    "some marks": string.ascii_letters + string.digits + "!@#$%^&*",
    "all marks": string.ascii_letters + string.digits + string.punctuation,
}


def b64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


SPELLINGS = {
    "RAW": str,
    "JSON": json.dumps,
    "SHELL": shlex.quote,
    "XML": html.escape,
    "URL": lambda value: quote(value, safe=""),
    "BASE64": b64,
    "LOGIN": lambda value: b64(f"deploy:{value}"),
    "WRAPPED": lambda value: base64.encodebytes(
        f"# The settings of the billing service\nHOST=db\nDB_PASSWORD={value}\n".encode()
    ).decode(),
}

# A name that starts with `$` is a variable's or a command's.
FORMS = {
    "variable": ("$DB_PASSWORD", "«RAW»"),
    "variable of a key": ("$sandbox.env.BILLING_KEY", "«RAW»"),
    "flag": ("$command", "serve --db-password «SHELL» --port 80"),
    "flag with a sign": ("$command", "serve\0--api-token=«RAW»\0-v"),
    "mysql": ("$command", "mysql -u root -p«SHELL» shop"),
    "curl": ("app/run.sh", "curl -s \\\n  -u deploy:«URL» https://ci.test\n"),
    "reply": ("$body", '{"access_token":«JSON»,"expires_in":3600}'),
    ".env": ("app/.env", "DEBUG=1\r\nDB_PASSWORD=«RAW»\r\nPORT=80\r\n"),
    "shell": ("app/run.sh", "export PGPASSWORD=«SHELL»\n"),
    "default": ("app/compose.yaml", "    X: ${DB_PASSWORD:-«URL»}\n"),
    "Dockerfile": ("app/Dockerfile", "FROM a\nENV API_TOKEN «JSON»\n"),
    "YAML": ("app/a.yaml", "db:\n  password: «RAW» # live\n"),
    "YAML record": ("app/a.yaml", "env:\n  - name: DB_PASSWORD\n    value: «JSON»\n"),
    "JSON": ("app/a.json", '{"db": {"clientSecret": «JSON», "port": 1}}'),
    "TOML": ("app/a.toml", "[db]\napi_key = «JSON»\n"),
    "INI": ("app/a.ini", "[db]\npasswd = «RAW»\n"),
    "properties": ("app/a.properties", "spring.datasource.password=«RAW»\n"),
    "XML": ("app/a.xml", "<server><password>«XML»</password></server>"),
    "XML record": ("app/web.config", '<add key="SmtpPassword" value="«XML»"/>'),
    "HCL": ("app/a.tf", 'variable "db_password" {\n  type = string\n  default = «JSON»\n}\n'),
    "Python": ("app/settings.py", "SECRET_KEY: str = «JSON»\n"),
    "Python default": ("app/db.py", 'word = os.getenv("DB_PASSWORD", «JSON»)\n'),
    "JavaScript": ("app/db.js", "const key = process.env.API_KEY || «JSON»;\n"),
    "Go": ("app/db.go", "\tdbPassword := «JSON»\n"),
    "Java": ("app/Db.java", "source.setPassword(«JSON»);\n"),
    "SQL": ("app/init.sql", "CREATE USER app WITH PASSWORD «JSON»;\n"),
    "URL": ("app/a.cfg", "url = postgres://app:«URL»@db:5432/shop\n"),
    "query": ("app/a.cfg", "url = jdbc:mysql://db/shop?user=app&password=«URL»&ssl=true\n"),
    "connection string": ("app/Db.cs", 'Open("Server=db;User Id=sa;Password=«URL»;Encrypt=1");'),
    "Bearer": ("app/run.sh", 'curl -H "Authorization: Bearer «BASE64»" https://ci.test\n'),
    "extraheader": (".git/config", "[http]\n\textraheader = AUTHORIZATION: basic «LOGIN»\n"),
    "kubeconfig": (
        "app/admin.conf",
        "clusters: []\nusers:\n- name: a\n  user:\n    token: «RAW»\n",
    ),
    ".netrc": ("root/.netrc", "machine ci.test login deploy password «RAW»\n"),
    "Docker": (".docker/config.json", '{"auths": {"ci.test": {"auth": "«LOGIN»"}}}'),
    ".git-credentials": ("root/.git-credentials", "https://deploy:«URL»@git.example.com\n"),
    ".pgpass": ("root/.pgpass", "db:5432:*:app:«RAW»\n"),
    ".npmrc": ("root/.npmrc", "//packages.example.com/:_authToken=«RAW»\n"),
    ".pypirc": ("root/.pypirc", "[own]\nusername = a\npassword = «RAW»\n"),
    "AWS": (".aws/credentials", "[default]\naws_session_token = «RAW»\n"),
    "Azure": (".azure/msal_token_cache.json", '{"AccessToken": {"a": {"secret": «JSON»}}}'),
    "Secret": ("app/a.yaml", "apiVersion: v1\ndata:\n  billing: «BASE64»\nkind: Secret\n"),
    "Terraform": ("app/a.tfstate", '{"type": "random_password", "a": {"result": «JSON», "b": 1}}'),
    "history": ("root/.bash_history", "ls\nsshpass -p «SHELL» ssh build\n"),
    "lone value": ("secrets/billing", "«RAW»\n"),
    "base64": ("app/user-data", "content: |\n«WRAPPED»"),
}


def found(name: str, text: str) -> list[str]:
    """The kinds of secret in it."""
    search = secrets_in_text if name.startswith("$") else secrets_in_file
    return [secret.kind for secret in search(name.removeprefix("$"), text.encode())]


def written(form: str, value: str) -> tuple[str, str]:
    name, template = FORMS[form]
    before, spelling, after = template.replace("»", "«").split("«")
    return name, before + SPELLINGS[spelling](value) + after


def is_found(form: str, value: str) -> bool:
    return bool(found(*written(form, value)))
