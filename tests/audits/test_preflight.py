"""From an audit to a run, at the command line. One property keeps the audits short."""

import json
import subprocess
import sys

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tightbox.evidence.keys import public_pem

UNDER = ("--policy", "ceiling.yaml", "--require", "observation")
CERTIFIED = (*UNDER, "--certificate", "c.json", "--key", "ci.pub")
GATED_TESTS = """
def test_fits(tightbox_preflight):
    assert tightbox_preflight("task.yaml", require="observation").verdict == "held"

def test_has_drifted(tightbox_preflight):
    tightbox_preflight("task.yaml", certificate="c.json", key="ci.pub", require="observation")
"""


def test_audit_certify_check_and_run(me):
    key = Ed25519PrivateKey.generate()
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    me.write("ci.pem", key.private_bytes(*form, serialization.NoEncryption()).decode())
    me.write("ci.pub", public_pem(key.public_key()).decode())
    me.write("ceiling.yaml", "version: 1\nnetwork: {allow: [docs.example.com]}")
    me.mkdir("fixture")
    me.write("fixture/code.py", "first")
    task = me.task("sandbox: {workspace: fixture}", "network: {allow: [docs.example.com]}")
    signing = ("--certificate", "c.json", "--signing-key", "ci.pem")
    files = ("--html", "r.html", "--sarif", "r.sarif", "--junit", "r.xml")

    done = me.tightbox("audit", task, *UNDER, *signing, *files, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["properties"]) == (0, {"observation": "held"}), report
    (check,) = (each for each in report["checks"] if each["id"] == "blast-radius.ceiling")
    assert (check["verdict"], check["control"]) == ("held", "caught")
    assert all((me.folder / name).stat().st_size for name in files[1::2])

    done = me.tightbox("preflight", task, *CERTIFIED, "--json")
    assert (done.returncode, json.loads(done.stdout)["drift"]) == (0, [])
    summary = json.loads(me.tightbox("run", task, *CERTIFIED, "--json", "true").stdout)
    assert (summary["certificate"], summary["certified"]) == (report["certificate"]["digest"], True)

    me.write("fixture/code.py", "First")
    done = me.tightbox("preflight", task, *CERTIFIED)
    assert (done.returncode, "code.py was changed" in done.stdout) == (1, True)
    done = me.tightbox("run", task, *CERTIFIED, "--", "echo", "ran")
    assert (done.returncode, done.stdout, "code.py was changed" in done.stderr) == (125, "", True)

    me.write("test_gated.py", GATED_TESTS)
    me.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    pytest = [sys.executable, "-m", "pytest", "-p", "tightbox.pytest_plugin", "test_gated.py"]
    done = subprocess.run(pytest, check=False, **me.options(capture_output=True, text=True))
    assert "1 failed, 1 passed" in done.stdout
    assert "Pass the same --policy" in done.stdout

    me.task("network: {allow: [other.example.com]}", "setup: echo built")
    done = me.tightbox("run", task, "--policy", "ceiling.yaml", "--", "echo", "ran")
    assert (done.returncode, done.stdout, "task.yaml:2" in done.stderr) == (125, "", True)
    done = me.tightbox("audit", task, *UNDER, *signing, "--build")
    assert (done.returncode, "blast-radius.ceiling" in done.stdout) == (1, True)
    assert "setup: echo" not in done.stderr
    assert "no certificate was written" in done.stderr
    assert not (me.folder / "c.json").exists()
    assert me.tightbox("preflight", task, *CERTIFIED).returncode == 2


def test_a_pre_flight_loads_nothing_that_only_a_trial_needs():
    source = "import sys, tightbox.cli.preflight; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    slow = {"asyncio", "cryptography.x509", "docker", "hyperscan", "requests", "urllib.request"}
    assert not slow.intersection(loaded)


def test_the_plugin_loads_nothing_else_of_tightbox():
    source = (
        "import sys, tightbox.pytest_plugin; print(*(m for m in sys.modules if 'tightbox.' in m))"
    )
    done = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["tightbox.version", "tightbox.pytest_plugin"]
