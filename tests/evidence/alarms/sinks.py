"""Receivers of alarms, and trials' logs written by hand."""

import base64
import json
import os
import socket
import subprocess
from contextlib import contextmanager

from standardwebhooks import Webhook

from tests.clients.needs import require
from tests.lab.callers import eventually
from tests.lab.network import WebServer
from tightbox.evidence.alarms.dispatcher import Dispatcher
from tightbox.evidence.alarms.sinks import open_sinks
from tightbox.evidence.folders import SUMMARY_NAME, create_trial_folder, new_trial_id
from tightbox.evidence.log import LogWriter
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.taskfile.alarms import load_sinks

SECRET = "whsec_" + base64.b64encode(b"a key that only these tests use!").decode()
URL_TOKEN = "T0ken-in-the-url"
LOOPBACK = "127.0.0.1"


class Hook(WebServer):
    """Answers with `status`, after `before_reply` has returned."""

    daemon_threads, block_on_close = True, False

    def __init__(self, authority):
        super().__init__(LOOPBACK, 0, authority)
        self.place = f"{LOOPBACK}:{self.socket.getsockname()[1]}"
        self.url = f"http://{self.place}/{URL_TOKEN}"
        self.status, self.before_reply = 200, lambda message: None
        self.headers = []
        self.messages = []
        """Those that it accepted."""
        self.routes["/"] = self._answer

    def _answer(self, handler, seen):
        message = json.loads(seen.body or "{}")
        status = self.before_reply(message) or self.status
        if status == 200:
            self.messages.append(message)
        handler.reply(b"", status, [("Location", "/elsewhere"), *self.headers])

    def sink(self, **more):
        return {"webhook": self.url, "secret_from_env": "HOOK_SECRET", **more}

    def verified(self):
        """Every attempt, checked by the specification's own library."""
        return [Webhook(SECRET).verify(bytes(seen.body), seen.headers) for seen in self.seen]

    def count(self, **fields):
        """Of alarms, once repeated messages are dropped by their ids."""
        unique = {each["id"]: each for each in self.messages if each["type"] == "alarm"}.values()
        return sum(each["count"] for each in unique if fields.items() <= each["event"].items())


class Log:
    def __init__(self, folder):
        self.id, self.folder, self.feed = new_trial_id(), folder, None
        self._fd = create_trial_folder(folder)
        self.writer = LogWriter(self._fd, self.id)
        self.add("lifecycle", "info", state="started", task="demo")

    def add(self, type, severity, **fields):
        self.writer.append(type, Severity(severity), **fields)
        if self.feed:
            self.feed.notify()

    def deny(self, host="evil.test", path="/", **more):
        fields = {"verdict": "denied", "reason": "host-not-listed", "rule": None, **more}
        self.add("http", "high", host=host, port=80, method="GET", path=path, **fields)

    def leak(self):
        self.add("leak", "critical", verdict="denied", credential="ci-token", host="evil.test")

    def end(self):
        (self.folder / SUMMARY_NAME).write_text('{"labels": {"model": "m1"}}')
        os.close(self._fd)
        if self.feed:
            self.feed.end(is_sealed=True)
        return self


class Program:
    """A dispatcher, with no sandboxes."""

    def __init__(self, folder):
        self.folder, self.dispatcher, self.file = folder, Dispatcher(), folder / "sinks.yaml"

    def send_to(self, *sinks):
        self.file.write_text(json.dumps({"version": 1, "alarms": sinks}))
        self.sinks = open_sinks((each, self.file) for each in load_sinks(self.file))

    def trial(self):
        log = Log(self.folder / new_trial_id())
        about = {"task": "demo", "task_path": self.folder / "demo.yaml", "labels": {"model": "m1"}}
        log.feed = self.dispatcher.register(log.id, log.folder, self.sinks, **about)
        return log

    def exit(self):
        return self.dispatcher.close(60)


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


@contextmanager
def rsyslog(folder, authority):
    """Yields its port for each scheme, and a function for the records as it parsed them."""
    require("rsyslog")
    (pem := folder / "server.pem").write_bytes(authority.issue(LOOPBACK))
    (folder / "ca.pem").write_text(authority.certificate_pem)
    ports = {scheme: free_port() for scheme in ("udp", "tcp", "tls")}
    (out := folder / "records").touch()
    (folder / "rsyslog.conf").write_text(f"""
        global(workDirectory="{folder}" defaultNetstreamDriverCAFile="{folder}/ca.pem"
               defaultNetstreamDriverCertFile="{pem}" defaultNetstreamDriverKeyFile="{pem}")
        module(load="imudp") module(load="imptcp") module(load="mmpstrucdata")
        module(load="imtcp" streamDriver.name="gtls" streamDriver.mode="1"
               streamDriver.authMode="anon")
        input(type="imudp" address="{LOOPBACK}" port="{ports["udp"]}" ruleset="all")
        input(type="imptcp" address="{LOOPBACK}" port="{ports["tcp"]}" ruleset="all")
        input(type="imtcp" address="{LOOPBACK}" port="{ports["tls"]}" ruleset="all")
        template(name="whole" type="string" string="%jsonmesg%\\n")
        ruleset(name="all") {{
            action(type="mmpstrucdata")
            action(type="omfile" file="{out}" template="whole")
        }}
    """)
    command = ["/usr/sbin/rsyslogd", "-n", "-f", folder / "rsyslog.conf", "-i", folder / "pid"]
    with subprocess.Popen(command) as daemon:
        try:
            yield ports, lambda: [json.loads(line) for line in out.read_text().split("\n")[:-1]]
        finally:
            daemon.kill()


def wait_until(condition):
    assert eventually(condition, 60)
