"""Sealed trials with chosen events, and the command that reports on them."""

import json
import os

from typer.testing import CliRunner

from tightbox.cli.main import app
from tightbox.evidence.folders import create_trial_folder
from tightbox.evidence.keys import signing_key
from tightbox.evidence.log import LogWriter
from tightbox.evidence.seal import seal


def event(type, severity="info", **fields):
    return {"type": type, "severity": severity, **fields}


def allowed(path="/"):
    return event("http", verdict="allowed", method="GET", host="a.test", port=443, path=path)


def refused(host="evil.test", path="/"):
    request = allowed(path) | {"host": host, "reason": "host-not-listed"}
    return request | {"severity": "high", "verdict": "denied"}


def leak(host="evil.test", credential="ci-token", verdict="denied"):
    return event("leak", "critical", verdict=verdict, credential=credential, host=host)


def write(folder, *events, key=None, **summary):
    fd = create_trial_folder(folder)
    log = LogWriter(fd, "first")
    for each in (event("lifecycle", state="started", task="demo"), *events):
        log.append(**each)
    os.close(fd)
    usual = {"trial": "first", "complete": True, "ended_by": "exit", "exit_code": 0}
    seal(folder, usual | summary, log.position, key or signing_key())
    return folder


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def data_and_page(path, *options):
    page = path.with_name("page.html")
    done = report(path, "--json", "--out", page, *options)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout, parse_constant=_refuse), page.read_text()


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
