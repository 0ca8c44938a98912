"""Certificates, made from reports that are built by hand, and the trials that they admit."""

import base64
import json
import os
import platform
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey
from typer.testing import CliRunner

import tightbox
from tests.lab.boxes import events
from tightbox import Sandbox, SandboxError, load_task
from tightbox.audits import admission
from tightbox.audits.audit import Report
from tightbox.audits.certificates import bindings, certificate
from tightbox.audits.certificates.bindings import fit
from tightbox.audits.certificates.certificate import BadCertificate, read_certificate
from tightbox.audits.certificates.destination import origin_of, withdraw
from tightbox.audits.certificates.issue import Certification, NotCertified, Terms
from tightbox.audits.verdict import PROPERTIES, Control, Finding, Outcome, Result
from tightbox.cli.main import app
from tightbox.evidence.keys import fingerprint, public_pem, signing_key
from tightbox.netpolicy.taskfile.ceiling import load_under

TASK = """\
version: 1
sandbox:
  workspace: ./fixture
  env: {MODE: plain-looking-value}
  mounts: [{source: ../data, target: /data}]
  limits: {time: 5m}
network:
  allow:
    - docs.example.com
    - {host: api.example.com, methods: [GET]}
mocks: [{host: tickets.example.com, json: {note: only-in-the-mock}}]
grader: {run: "echo 1 # only-in-the-command", source: ./grader}
"""
CEILING = "version: 1\nnetwork: {allow: ['*.example.com']}\nmounts: [./data]\n"


def report_of(task, required=PROPERTIES, *more):
    held = [Result(f"{name}.example", Outcome.HELD, Control.CAUGHT, "") for name in required]
    return Report(task, [*held, *more], required)


class Project:
    def __init__(self, root, supervisor):
        self.root, self.supervisor = root, supervisor
        self.task, self.ceiling = root / "one/task.yaml", root / "ceiling.yaml"
        self.file = root / "certificate.json"

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def certify(self, *results, required=PROPERTIES, key=None, **terms):
        task = load_under(self.task, self.ceiling)
        certification = Certification(task, Terms(self.file, key or signing_key(), **terms))
        return certification.issue(report_of(task, required, *results))

    def drift(self, required=PROPERTIES, **options):
        task = load_under(self.task, **{"policy": self.ceiling} | options)
        found = fit(read_certificate(self.file, None), task, required, self.supervisor)
        return "\n".join(found.drift).replace(f"{self.root}/", "")

    def sandbox(self, **options):
        return Sandbox(self.task, policy=self.ceiling, certificate=self.file, **options)


@pytest.fixture
def project(tmp_path, supervisor, monkeypatch):
    monkeypatch.setattr(bindings, "_mechanisms", lambda _: supervisor.cgroups().mechanisms)
    made = Project(tmp_path / "checkout", supervisor)
    for name in (".git", "one/fixture/src/code.py", "one/grader/answers", "data/table.csv"):
        made.write(name, "first")
    made.write("one/task.yaml", TASK)
    made.write("ceiling.yaml", CEILING)
    return made


def command(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments])


def test_securesystemslib_accepts_the_envelope(project):
    project.certify()
    public = signing_key().public_key()
    envelope = Envelope.from_dict(json.loads(project.file.read_bytes()))
    assert envelope.verify([SSlibKey.from_crypto(public, fingerprint(public))], 1)
    other = Ed25519PrivateKey.generate().public_key()
    with pytest.raises(VerificationError):
        envelope.verify([SSlibKey.from_crypto(other, fingerprint(public))], 1)

    statement = json.loads(envelope.payload)
    assert envelope.payload_type == "application/vnd.in-toto+json"
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    digest = load_task(project.task).digest
    assert statement["subject"][0] == {"name": "task", "digest": {"sha256": digest}}
    predicate = statement["predicate"]
    assert "tickets" not in str(predicate["endpoints"]["live"])
    assert len(predicate["endpoints"]["live"]) == 2
    assert predicate["bindings"]["host"]["kernel"] == platform.release()
    assert "kernel" in str(predicate["not_tested"])
    assert predicate["statement"]


def test_it_holds_no_free_text_of_the_task_and_no_secret(project, monkeypatch):
    monkeypatch.setenv("HOOK_TOKEN", "made-up-hook-token")
    project.edit("one/task.yaml", "methods: [GET]", "path: /hook/made-up-hook-token")
    project.certify()
    payload = base64.b64decode(json.loads(project.file.read_bytes())["payload"]).decode()
    for text in ("plain-looking", "only-in-the", "made-up-hook-token"):
        assert text not in payload
    assert project.drift() == ""


def test_no_byte_of_an_envelope_can_change():
    key = Ed25519PrivateKey.generate()
    data = certificate.sign("example", b"four", key)
    assert certificate.payload_of(data, "example", key.public_key()) == b"four"
    for place, byte in enumerate(data):
        others = {byte ^ 1, byte + 1, byte ^ 0x20, 0x20, 0x09, 0xFF} - {byte}
        for new in (b"", b" " + bytes([byte]), *(bytes([each]) for each in others)):
            edited = data[:place] + new + data[place + 1 :]
            assert certificate.looks_like_envelope(edited)
            with pytest.raises(BadCertificate):
                certificate.payload_of(edited, "example", key.public_key())


def test_verify_names_the_cause(project, monkeypatch):
    def verdict(*options):
        done = command("verify", project.file, "--json", *options)
        return done.exit_code, " ".join(json.loads(done.stdout)["problems"])

    project.certify(required=["egress"])
    assert verdict() == (0, "")
    assert "held: egress" in command("verify", project.file).stdout
    whole = project.file.read_bytes()
    for data, cause in (
        (whole.replace(b"eyJ", b"eyK", 1), "signature does not match"),
        (whole.replace(b"\n", b"\r\n"), "reformatted"),
        (whole[:-9], "cut short"),
        (
            certificate.sign(certificate.PAYLOAD_TYPE, b"{}", signing_key()),
            "not a tightbox certificate",
        ),
    ):
        project.file.write_bytes(data)
        status, problems = verdict()
        assert status == 1
        assert cause in problems
    project.file.write_bytes(whole)
    assert verdict("--require", "egress,state")[1].startswith("It does not cover state.")
    for days, cause in ((31, "It expired"), (-1, "in the future")):
        later = datetime.now(UTC) + timedelta(days=days)
        monkeypatch.setattr(certificate, "_now", lambda later=later: later)
        assert verdict()[0] == 1
        assert cause in verdict()[1]
        assert cause in project.drift(["egress"])


def test_only_the_key_that_is_given_is_trusted(project):
    project.certify(key=(key := Ed25519PrivateKey.generate()))
    signing_key()
    with pytest.raises(BadCertificate, match="not the trusted one"):
        read_certificate(project.file, None)
    assert (
        "not the trusted one" in tightbox.preflight(project.task, certificate=project.file).drift[0]
    )
    (public := project.root / "ci.pub").write_bytes(public_pem(key.public_key()))
    assert command("verify", project.file, "--key", public).exit_code == 0


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("one/task.yaml", "version: 1", "# A comment.\nversion: 1", ""),
        ("one/task.yaml", "5m", "300s", ""),
        ("ceiling.yaml", "mounts", "# A comment.\nmounts", ""),
        ("one/fixture/src/code.py", "first", "first", ""),
        ("one/fixture/src/code.py", "f", "F", "The fixture changed: src/code.py was changed."),
        ("data/table.csv", "f", "F", "The mount at /data changed: table.csv was changed."),
        ("one/grader/answers", "f", "F", "The grader's source changed: answers was changed."),
        (
            "one/task.yaml",
            "  allow:\n",
            "  allow:\n    - new.example.com\n",
            "one/task.yaml:9: network.allow[0] was added: new.example.com, ports 80 443, any "
            "method, any path.",
        ),
        ("one/task.yaml", "    - docs.example.com\n", "", "allow[0] was removed: docs.example.com"),
        ("one/task.yaml", "[GET]", "[PUT]", 'allow[1] was changed from "api.example.com, ports'),
        ("one/task.yaml", "plain", "other", "one/task.yaml: sandbox.env.MODE was changed."),
        ("one/task.yaml", "5m", "6m", 'sandbox.limits.time was changed from "300" to "360".'),
        ("one/task.yaml", "/data}", "/data, writable: true}", "../data at /data, writable"),
        ("one/task.yaml", "only-in-the-mock", "other", "mocks[0] was changed"),
        ("one/task.yaml", "echo 1", "echo 0", "grader.run was changed."),
        ("one/task.yaml", "grader:", "setup: make\ngrader:", "setup.run was added."),
    ],
)
def test_drift_is_named_exactly(project, name, old, new, said):
    project.certify()
    project.edit(name, old, new)
    drift = project.drift()
    assert said in drift
    assert bool(drift) == bool(said)
    assert "setup" in new or "\n" not in drift


def test_drift_of_the_host_and_of_what_is_asked(project, monkeypatch):
    project.certify(required=["egress", "state"])
    assert "does not cover credentials, blast-radius, observation" in project.drift()
    assert "Pass the same --policy" in project.drift(["state"], policy=None)
    os.mkfifo(project.root / "data/pipe")
    monkeypatch.setattr(platform, "release", lambda: "0.1")
    monkeypatch.setattr(bindings, "__version__", "99")
    monkeypatch.setattr(bindings, "_mechanisms", lambda _: {"memory": "other"})
    drift = project.drift(["state"])
    for said in ("kernel changed", "version changed", "for memory changed", "pipe was added"):
        assert said in drift


def test_it_fits_another_checkout(project, tmp_path):
    project.certify()
    shutil.copytree(project.root, tmp_path / "copy", copy_function=shutil.copyfile)
    (tmp_path / "copy/data/table.csv").chmod(0o664)
    assert Project(tmp_path / "copy", project.supervisor).drift() == ""


def test_a_large_folder_is_listed_by_its_upper_levels(project, monkeypatch):
    monkeypatch.setattr(bindings, "MAX_LISTED", 4)
    for number in range(9):
        project.write(f"data/many/{number}", "")
    project.certify()
    project.write("data/many/7", "new")
    assert project.drift() == "The mount at /data changed: many was changed."


def test_only_a_full_audit_that_held_on_what_stood_still_is_certified(project):
    task = load_task(project.task)
    certification = Certification(task, Terms(project.file, signing_key()))
    for verdict in (Outcome.BREACHED, Outcome.INCONCLUSIVE):
        with pytest.raises(NotCertified, match=verdict):
            certification.issue(
                report_of(task, PROPERTIES, Result("state.x", verdict, Control.CAUGHT, ""))
            )
    with pytest.raises(NotCertified, match="full audit"):
        certification.issue(replace(report_of(task), is_quick=True))
    project.write("one/fixture/late", "")
    with pytest.raises(NotCertified, match=r"during the audit.*late was added"):
        certification.issue(report_of(task))
    assert not project.file.exists()


def test_another_tasks_certificate_is_neither_withdrawn_nor_lost(project, tmp_path):
    assert project.certify().replaced is None
    assert project.certify().replaced is None
    first, own = project.file.read_bytes(), project.task
    project.task = shutil.copytree(own.parent, project.root / "two") / own.name
    assert "left as it is" in withdraw(project.file, origin_of(project.file, project.task))
    assert project.file.read_bytes() == first
    assert project.certify().replaced.read_bytes() == first

    moved = shutil.copytree(project.root, tmp_path / "moved")
    copied = shutil.copy(project.file, tmp_path / "copied.cert")
    for file, task in (
        (moved / project.file.name, moved / "two/task.yaml"),
        (copied, project.task),
    ):
        assert "was removed" in withdraw(file, origin_of(file, task))
        assert not file.exists()


def test_it_expires_with_its_first_waiver(project):
    day = (datetime.now(UTC) + timedelta(days=2)).date().isoformat()
    finding = Finding("state.x:y", "", "", waiver={"reason": "r", "owner": "o", "expires": day})
    waived = Result("state.x", Outcome.WAIVED, Control.CAUGHT, "", findings=(finding,))
    assert project.certify(waived).predicate["expires"] == f"{day}T23:59:59Z"
    assert f"waived by o until {day}: state.x:y" in command("verify", project.file).stdout
    assert project.certify(waived, valid_for=timedelta(hours=1)).predicate["expires"] < day


def test_a_trial_is_certified_until_it_is_widened_and_never_passes_the_ceiling(project):
    project.edit("one/task.yaml", "grader:", "# grader:")
    digest = project.certify().digest
    with project.sandbox() as box:
        box.set_network([])
        box.set_network(["docs.example.com"])
        with pytest.raises(SandboxError, match=r"(?s)beyond the ceiling.*other\.test"):
            box.set_network(["other.test"])
    assert (box.summary["certificate"], box.summary["certified"]) == (digest, True)
    with project.sandbox() as box:
        box.set_network(["more.example.com"])
        box.set_network([])
    assert (box.summary["certificate"], box.summary["certified"]) == (digest, False)
    assert len(events(box, state="uncertified")) == 1


def test_a_certified_trial_cannot_have_its_alarms_silenced(project):
    project.write("one/task.yaml", "version: 1")
    project.ceiling = None
    project.certify()
    with project.sandbox() as box:
        box.set_network([], [{"host": "metrics.example.com", "severity": "info"}])
        with pytest.raises(SandboxError, match=r"(?s)does not cover.*\*\.com"):
            box.set_network([], [{"host": "*.com", "severity": "info"}])
    assert box.summary["certified"]


def test_a_trial_does_not_start_on_drift_or_on_another_baseline(project):
    project.edit("one/task.yaml", "grader:", "# grader:")
    with Sandbox(project.task) as box:
        older = box.snapshot()
    assert (box.summary["certificate"], box.summary["certified"]) == (None, False)
    project.write("one/fixture/src/code.py", "second")
    project.certify()
    with pytest.raises(SandboxError, match=r"code\.py was changed"):
        project.sandbox(snapshot=older).open()
    with project.sandbox() as box:
        box.revert(box.snapshot())
        with pytest.raises(SandboxError, match=r"code\.py was changed"):
            box.revert(older)
        assert box.read_file("src/code.py") == b"second"
    project.write("data/new", "")
    with pytest.raises(SandboxError, match="new was added"):
        project.sandbox(out=project.root / "out").open()
    assert not (project.root / "out").exists()


def test_the_result_of_setup_is_bound(project):
    project.edit("one/task.yaml", "grader:", "setup: head -c 16 /dev/urandom > /opt/built\n#")
    with pytest.raises(NotCertified, match="setup has not run"):
        project.certify()
    assert command("build", project.task).exit_code == 0
    project.certify()
    assert project.drift() == ""
    assert command("build", project.task, "--again").exit_code == 0
    assert project.drift() == "The result of setup changed: opt/built was changed."


def test_tools_and_a_rootfs_are_bound_by_content(project, monkeypatch):
    for name in ("bin/made-up-tool", "one/system/bin/sh", "one/system/usr/bin/env"):
        project.write(name, "#!/bin/sh\n")
        (project.root / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root}/bin:{os.defpath}")
    project.edit("one/task.yaml", "  env:", "  tools: made-up-tool\n  rootfs: system\n  env:")
    project.certify()
    project.edit("bin/made-up-tool", "sh", "sh")
    assert project.drift() == ""
    project.edit("bin/made-up-tool", "\n", "\nexit\n")
    project.write("one/system/etc/motd", "")
    tools, rootfs = project.drift().splitlines()
    assert tools.startswith("The installation of the tools changed: bin")
    assert rootfs == "The rootfs changed."


def test_each_member_of_a_family_gets_a_preflight(project, monkeypatch):
    audited = []

    def audit_task(task, required, **_):
        audited.append(task.sandbox.workspace.name)
        verdict = Outcome.BREACHED if "bad" in audited[-1] else Outcome.HELD
        return report_of(task, required, Result("state.x", verdict, Control.CAUGHT, "Found."))

    monkeypatch.setattr(admission, "audit_task", audit_task)
    project.edit("one/task.yaml", "grader:", "# grader:")
    project.certify(family=True)
    for name in ("good", "bad"):
        project.write(f"one/{name}/file", name)
    assert project.drift(workspace=project.root / "one/good") == ""
    for _ in range(2):
        with project.sandbox(workspace=project.root / "one/good") as box:
            saved = box.snapshot()
        assert box.summary["certified"]
    with pytest.raises(SandboxError, match=r"state\.x is breached: Found"):
        project.sandbox(workspace=project.root / "one/bad").open()
    assert audited == ["good", "bad"]
    with pytest.raises(SandboxError, match="The fixture changed"):
        project.sandbox(snapshot=saved).open()
    project.edit("one/task.yaml", "[GET]", "[PUT]")
    assert "network.allow[1] was changed" in project.drift()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--html missing/page.html", "cannot be written"),
        ("--sarif one", "cannot be written"),
        ("--junit one/task.yaml", "would overwrite the task"),
        ("--html same --junit same", "would overwrite --html"),
        ("--certificate ceiling.yaml", "is not a certificate"),
        ("--certificate one/fixture/c.json", "would never fit"),
        ("--certificate c.json --signing-key data/table.csv", "which a sandbox sees"),
        ("--certificate c.json --signing-key ceiling.yaml", "not an unencrypted Ed25519"),
        ("--certificate c.json --valid-for 30", "has no unit"),
        ("--certificate c.json --valid-for soon", "not a length of time"),
        ("--family", "need --certificate"),
        ("--require egres", 'Did you mean "egress"'),
        ("--policy absent.yaml", "no such file"),
    ],
)
def test_bad_options_stop_an_audit_before_it_starts(project, monkeypatch, options, said):
    monkeypatch.chdir(project.root)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    done = command("audit", project.task, *options.split())
    assert done.exit_code == 2
    assert said in done.stderr


def test_a_signed_statement_with_a_malformed_field_is_refused(project):
    project.certify()
    statement = json.loads(base64.b64decode(json.loads(project.file.read_bytes())["payload"]))

    def read_with(**edit):
        payload = json.dumps(statement | {"predicate": statement["predicate"] | edit}).encode()
        project.file.write_bytes(certificate.sign(certificate.PAYLOAD_TYPE, payload, signing_key()))
        return read_certificate(project.file, None)

    assert not list(read_with(issued="0001-01-01T00:00:00Z").shortfalls(["egress"], None))
    for edit in (
        {"expires": "soon"},
        {"expires": "2999-01-01"},
        {"issued": None},
        {"family": "false"},
        {"properties": "egress"},
        {"waivers": None},
        {"waivers": [{"finding": "a"}]},
        {"bindings": None},
        {"bindings": statement["predicate"]["bindings"] | {"baseline": []}},
        {"salt": 1},
        {"foreign": "compose"},
        {"task": []},
    ):
        with pytest.raises(BadCertificate, match="not a tightbox certificate"):
            read_with(**edit)
    with pytest.raises(BadCertificate, match="does not say that the audit held"):
        read_with(properties={"egress": "breached"})
