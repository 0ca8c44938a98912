"""Time from a sandbox's attempt to its alarm at a webhook, beside a direct POST to that webhook.

python -m tests.in_lab python benchmarks/alarm_latency.py --samples 200

The webhook is a process of its own, and notes when each body has arrived. All times are read from
the one monotonic clock. An attempt starts just before the sandbox connects, with the name already
resolved, and breaks a rule of its own, so that it is the first of its kind and is not grouped. A
direct POST of the same message follows each, on a new connection, as the dispatcher's is.
"""

from __future__ import annotations

import argparse
import base64
import http.client
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.connection import Connection
from pathlib import Path

from tightbox import Sandbox
from tightbox.audits.lab.namespace import require_lab

PAUSE = 0.02
ATTEMPT = """
import socket, time
address = socket.gethostbyname("docs.test")
time.sleep({pause})
began = time.monotonic()
with socket.create_connection((address, 80)) as server:
    server.sendall(b"GET /{number} HTTP/1.1\\r\\nHost: docs.test\\r\\n\\r\\n")
    server.recv(100)
time.sleep({pause})
print(began)
"""


def serve(arrivals: Connection) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            arrived = time.monotonic()
            self.send_response_only(204)
            self.end_headers()
            arrivals.send((arrived, body))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        arrivals.send(server.server_port)
        server.serve_forever()


def next_arrival(arrivals: Connection) -> tuple[float, bytes]:
    if not arrivals.poll(30):
        raise SystemExit("Nothing reached the webhook.")
    return arrivals.recv()


def post(port: int, body: bytes) -> float:
    time.sleep(PAUSE)
    began = time.monotonic()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("POST", "/", body, {"content-type": "application/json"})
    connection.getresponse()
    connection.close()
    return began


def measure(folder: Path, port: int, arrivals: Connection, samples: int) -> dict[str, list[float]]:
    rules = [{"host": "docs.test", "paths": [f"/{number}"]} for number in range(samples)]
    sink = {"webhook": f"http://127.0.0.1:{port}/", "secret_from_env": "HOOK_SECRET"}
    task = {"version": 1, "network": {"allow": ["docs.test"], "deny": rules}, "alarms": [sink]}
    (path := folder / "task.yaml").write_text(json.dumps(task))
    times: dict[str, list[float]] = {"attempt to webhook": [], "direct POST": []}
    with Sandbox(path) as box:
        for number in range(samples):
            began = box.exec(["python3", "-c", ATTEMPT.format(number=number, pause=PAUSE)]).stdout
            arrived, body = next_arrival(arrivals)
            if json.loads(body)["rule"] != f"network.deny[{number}]":
                raise SystemExit(f"Another alarm came instead of this attempt's: {body!r}")
            times["attempt to webhook"].append(arrived - float(began))
            posted = post(port, body)
            times["direct POST"].append(next_arrival(arrivals)[0] - posted)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=200)
    samples = max(2, parser.parse_args().samples)
    require_lab()
    arrivals, theirs = multiprocessing.Pipe(duplex=False)
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        # The user's own sinks must not get these alarms.
        for kind in ("state", "config", "data"):
            os.environ[f"XDG_{kind.upper()}_HOME"] = f"{scratch}/{kind}"
        os.environ["HOOK_SECRET"] = f"whsec_{base64.b64encode(os.urandom(32)).decode()}"
        times = measure(Path(scratch), arrivals.recv(), arrivals, samples)
    for name, each in times.items():
        median, tail = statistics.median(each), statistics.quantiles(each, n=20)[-1]
        print(f"{name}: median {median * 1000:.2f} ms, 95th percentile {tail * 1000:.2f} ms")
    alarm, direct = map(statistics.median, times.values())
    print(f"ratio of medians: {alarm / direct:.1f}, over {samples} samples")


if __name__ == "__main__":
    main()
