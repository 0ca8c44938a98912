"""HTTP calls made inside a sandbox, all by one process, so that many cases share a trial."""

import json
from dataclasses import dataclass

_CLIENT = """
import http.client, json, os, sys, time, urllib.parse
results = []
for method, url, body, headers in json.load(sys.stdin):
    url, began = urllib.parse.urlsplit(os.path.expandvars(url)), time.monotonic()
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    connection, result = kind(url.netloc, timeout=60), {}
    try:
        headers = {name: os.path.expandvars(value) for name, value in headers.items()}
        target = url.path + "?" * bool(url.query) + url.query
        connection.request(method, target or "/", body and os.path.expandvars(body), headers)
        response = connection.getresponse()
        result.update(status=response.status)
        result.update(headers={name.lower(): value for name, value in response.getheaders()})
        result.update(text=response.read().decode("latin-1"))
    except http.client.IncompleteRead as error:
        result.update(error="cut", text=error.partial.decode("latin-1"))
    except (OSError, http.client.HTTPException) as error:
        result.update(error=type(error).__name__)
    connection.close()
    results.append(dict(result, seconds=time.monotonic() - began))
print(json.dumps(results))
"""


@dataclass
class Answer:
    seconds: float
    status: int | None = None
    headers: dict | None = None
    text: str | None = None
    error: str | None = None

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def reason(self):
        return self.headers.get("x-tightbox-reason")


def call(method, url, body=None, **headers):
    """`$NAME` in any part is the sandbox's variable."""
    text = body if body is None or isinstance(body, str) else json.dumps(body)
    return method, url, text, {name.replace("_", "-"): value for name, value in headers.items()}


def get(url, **headers):
    return call("GET", url, **headers)


def make(box, *calls):
    result = box.exec(["python3", "-c", _CLIENT], input=json.dumps(calls))
    assert result.exit_code == 0, result.stderr
    return [Answer(**each) for each in json.loads(result.stdout)]


def alarms(box):
    return [each for each in box.events() if each["severity"] in ("high", "critical")]
