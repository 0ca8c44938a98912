"""What a certificate outlives, whose count, and what may go into a trial that it covers."""

import base64
import gzip
import json
import os
import py_compile
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import tightbox
from tests.audits import test_certificates
from tests.audits.test_certificates import CEILING, command, report_of
from tests.lab.boxes import events
from tightbox import Batch, BatchError, BatchTrial, Sandbox, SandboxError
from tightbox.audits import recheck
from tightbox.audits.admission import Admission
from tightbox.audits.certificates import bindings
from tightbox.audits.preflight import run_setup
from tightbox.audits.verdict import Control, Finding, Outcome, Result
from tightbox.batches.plan import Requirements
from tightbox.batches.ray.upload import Packer, received
from tightbox.evidence.keys import fingerprint, public_pem, signing_key
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.trial.gate import Inputs

project = test_certificates.project

WAIVER = "waivers: [{finding: '%s', reason: r, owner: o, expires: %s}]\n"
ANSWER = "the forty-second word of the hidden answer key"


def token():
    return mint(CredentialSpec("", CredentialKind.GITHUB)).value


def waived(id, day):
    finding = Finding(id, "", "", waiver={"reason": "r", "owner": "o", "expires": day})
    return Result(id.partition(":")[0], Outcome.WAIVED, Control.CAUGHT, "", findings=(finding,))


def ungraded(project):
    project.edit("one/task.yaml", "grader:", "# grader:")


def gate_of(project, key=None):
    return Admission(load_under(project.task, project.ceiling), project.file, key)


def batch_of(project, trials, **options):
    gate = {"policy": project.ceiling, "certificate": project.file}
    return Batch(trials, project.root / "out", jobs=1, **gate, **options)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("mounts", WAIVER % ("state.x:other", "2999-01-01") + "mounts", ""),
        ("mounts", "setup: {allow: []}\nshared: [wiki.test]\nmounts", ""),
        ("'*.example.com'", "docs.example.com, api.example.com, more.test", ""),
        ("production: [", "production: [db.test, 10.8.0.0/16, ", ""),
        ("unrelated.test, ", "", ""),
        (", 10.9.0.0/16", "", "relies on 10.9.0.0/16 under production"),
        ("production: [", "production: [docs.example.com, ", "docs.example.com"),
        ("'*.example.com'", "api.example.com", "blast-radius.ceiling"),
        ("[./data]", "[]", "not among the ceiling's mounts"),
        ("mounts", "shared: [docs.example.com]\nmounts", "blast-radius.shared-hosts"),
    ],
)
def test_only_what_bears_on_the_task_counts_in_a_ceiling(project, old, new, said):
    project.write("ceiling.yaml", CEILING + "production: [unrelated.test, 10.9.0.0/16]\n")
    project.certify()
    project.edit("ceiling.yaml", old, new)
    drift = project.drift()
    assert (said in drift, bool(drift)) == (True, bool(said)), drift


def test_it_ends_with_a_waiver_that_it_relies_on(project):
    day = str((datetime.now(UTC) + timedelta(days=2)).date())
    project.write("ceiling.yaml", CEILING + WAIVER % ("state.x:y", day))
    project.certify(waived("state.x:y", day))
    project.write("ceiling.yaml", CEILING + WAIVER % ("state.x:y", "2999-01-01"))
    assert project.drift() == ""
    for waivers in ("", WAIVER % ("state.x:y", "2020-01-01"), WAIVER % ("state.x:z", day)):
        project.write("ceiling.yaml", CEILING + waivers)
        assert "relies on the waiver of state.x:y" in project.drift()


def test_an_excess_needs_only_the_waiver_of_the_ceiling_that_it_exceeds(project, monkeypatch):
    project.write("strict.yaml", strict := CEILING + "sandbox: {tier: gvisor}\n")
    monkeypatch.setenv("TIGHTBOX_POLICY", str(project.root / "strict.yaml"))
    id, day = "blast-radius.ceiling:sandbox.tier shared-kernel", "2999-01-01"
    project.write("strict.yaml", strict + WAIVER % (id, day))
    project.certify(waived(id, day))
    gate_of(project).check_standing()
    project.write("strict.yaml", strict)
    assert id in project.drift()


def test_a_tasks_own_waiver_certifies_nothing_under_a_ceiling(project, monkeypatch):
    own = WAIVER % ("state.x:y", "2999-01-01")
    project.write("one/task.yaml", f"version: 1\n{own}")
    ceiling, project.ceiling = project.ceiling, None
    project.certify(waived("state.x:y", "2999-01-01"))
    project.write("one/task.yaml", f"# A comment.\nversion: 1\n{own}")
    (gate := gate_of(project)).check_standing()
    bundle = Packer(Requirements(), bytes).pack(load_under(project.task, None), gate)
    monkeypatch.setenv("TIGHTBOX_POLICY", str(ceiling))
    with pytest.raises(SandboxError, match="certified with no ceiling"):
        gate_of(project).check_standing()
    # As on a Ray node, whose driver has no ceiling.
    with pytest.raises(SandboxError, match="relies on the waiver"), received(bundle, bytes):
        pass
    project.write("ceiling.yaml", CEILING + own)
    with received(bundle, bytes) as (_, moved):
        assert moved.certificate


def test_no_flag_reduces_a_required_certificate_to_some_properties(project):
    project.write("ceiling.yaml", CEILING + "certificates: {required: true}")
    project.certify(required=["state"])
    with pytest.raises(SandboxError, match="requires a whole certificate"):
        project.sandbox(require="state").open()
    assert command("verify", project.file, "--policy", project.ceiling).exit_code == 1


def test_it_binds_the_code_and_the_libraries(project, monkeypatch):
    project.certify()
    versions = bindings._library_versions() | {"h2 version": "0"}
    monkeypatch.setattr(bindings, "code_digest", lambda: "edited")
    monkeypatch.setattr(bindings, "_library_versions", lambda: versions)
    code, library = project.drift().splitlines()
    assert code.startswith("The code version changed")
    assert library.startswith("The h2 version changed")


def test_a_copy_goes_without_new_bytecode_and_keeps_its_setup(project):
    unsteady = "setup: {run: 'head -c 9 /dev/urandom > made'}\nmocks:"
    project.edit("one/task.yaml", "mocks:", unsteady)
    project.edit("one/task.yaml", "echo 1 #", "test -e /grader/__pycache__ || echo 1 #")
    run_setup(load_under(project.task, project.ceiling))
    project.certify()
    project.write("forged.py", "ANSWER = 42\n")
    for folder in ("one/fixture/src", "one/grader"):
        py_compile.compile(project.root / "forged.py", project.root / folder / "__pycache__/a.pyc")
    (mounted := project.root / "data/__pycache__").mkdir()
    (mounted / "empty.pyc").touch()
    with project.sandbox() as box:
        assert box.exec("ls src").stdout == "code.py\n"
    assert (box.summary["certified"], box.summary["score"]) == (True, 1)
    gate = {"policy": project.ceiling, "certificate": project.file, "require": "state"}
    assert tightbox.preflight(project.task, **gate).problems == []
    project.write("one/fixture/src/__pycache__/notes.txt", "")
    assert "notes.txt was added" in project.drift()


def test_bytecode_in_a_mount_is_examined_and_not_bound(project):
    source = project.root / "data/tool.py"
    source.write_text(f"SAMPLE = {token()!r}\n")
    project.certify()
    for mode in py_compile.PycInvalidationMode:
        cache = project.root / py_compile.compile(source, invalidation_mode=mode)
        assert project.drift() == ""
    with cache.open("ab") as file:
        file.write(f" {token()} ".encode())
    assert "holds a real-looking" in project.drift()
    project.write("answer.py", "ANSWER = 42\n")
    py_compile.compile(project.root / "answer.py", cache)
    assert "not compiled from the certified tool.py" in project.drift()
    cache = cache.rename(cache.with_name("answer.cpython-313.pyc"))
    assert "not compiled from the certified answer.py" in project.drift()
    cache = cache.rename(cache.with_name("notes.txt"))
    assert "notes.txt was added" in project.drift()

    cache.rename(cache.with_name("audited.pyc"))
    project.certify()
    assert project.drift() == ""
    shutil.rmtree(cache.parent)
    assert project.drift() == ""


def test_a_large_folder_is_read_again_only_if_it_changed(project, monkeypatch):
    monkeypatch.setattr(bindings, "_FILES_WORTH_KEEPING", 1)
    monkeypatch.setattr(bindings, "_SETTLED_NANOSECONDS", 0)
    folder, table = project.root / "data", project.root / "data/table.csv"
    first, status = bindings.read_tree(folder), table.stat()
    with monkeypatch.context() as patch:
        patch.setattr(bindings, "_content", None)
        assert bindings.read_tree(folder) == first
    while table.stat().st_ctime_ns == status.st_ctime_ns:
        table.write_text("First")
        os.utime(table, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert bindings.read_tree(folder) != first


def test_several_keys_are_trusted_unless_a_ceiling_names_its_own(project):
    signer, other = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    project.certify(key=signer)
    own, others = (public_pem(key.public_key()).decode() for key in (signer, other))
    project.write("keys/a.pem", own)
    project.write("keys/b.pem", others)
    project.write("both.pem", f"\ufeff# Old\n{others}\n# New\n{own}".replace("\n", "\r\n"))
    project.write("retired.pem", others + "".join(f"# {line}\n" for line in own.splitlines()))
    project.write("damaged.pem", own + others[:40])

    def status(*names, options=()):
        keys = [word for name in names for word in ("--key", project.root / name)]
        return command("verify", project.file, *keys, *options).exit_code

    for names in (
        ["keys/a.pem", "keys/b.pem"],
        ["keys/b.pem", "keys/a.pem"],
        ["both.pem"],
        ["keys"],
    ):
        assert status(*names) == 0
        assert gate_of(project, [project.root / name for name in names]).certificate
    assert [status(name) for name in ("keys/b.pem", "retired.pem", "damaged.pem")] == [1, 1, 2]
    under = ("--policy", project.ceiling)
    project.write("ceiling.yaml", CEILING + "certificates: {keys: both.pem}")
    assert status(options=under) == 0
    project.write("ceiling.yaml", CEILING + "certificates: {keys: keys/b.pem}")
    assert status("keys/a.pem", options=under) == 1
    with pytest.raises(SandboxError, match="Only the ceiling's"):
        gate_of(project, project.root / "keys/a.pem")


@pytest.mark.parametrize(
    ("text", "encoding", "status", "said"),
    [
        ("# None so far.\n\n" + "0" * 64, "utf-8", 0, ""),
        ("{digest}  # Withdrawn.\r\n", "utf-8-sig", 1, "It is revoked by"),
        ("# Lost.\n SHA256:{key}", "utf-16", 1, "key that signed it is revoked"),
        ("{digest:.63}", "utf-8", 2, "revoked.txt:1: This is not an id"),
        (None, None, 2, "Cannot read the revocation list"),
    ],
)
def test_revocation_is_honoured_everywhere(project, text, encoding, status, said):
    project.write("ceiling.yaml", CEILING + "certificates: {revoked: revoked.txt}")
    project.write("revoked.txt", "")
    facts, running = project.certify().as_dict(), gate_of(project)
    shown = command("verify", project.file).stdout
    assert f"certificate id: {facts['digest']}\n  key id: {facts['key']}" in shown
    (listed := project.root / "revoked.txt").unlink()
    if text:
        listed.write_bytes(text.format_map(facts).encode(encoding))
    done = command("verify", project.file, "--policy", project.ceiling)
    assert (done.exit_code, said in done.output) == (status, True)
    if not status:
        return running.check_standing()
    for use in (
        running.check_standing,
        project.sandbox,
        batch_of(project, [BatchTrial(project.task, "true")]).run,
    ):
        with pytest.raises(Exception, match=said):
            use()
    if status == 1:
        found = tightbox.preflight(project.task, certificate=project.file, policy=project.ceiling)
        assert said in found.drift[0]
    return None


def test_inputs_are_examined_before_a_batch_starts(project, monkeypatch):
    monkeypatch.setenv("DEPLOY_PASSWORD", own := f"x9-{os.urandom(8).hex()}")
    project.edit(
        "one/task.yaml", "mocks:", "credentials: [{name: c, kind: github, env: GH}]\nmocks:"
    )
    project.write("one/grader/answers", ANSWER)
    project.write("one/grader/count", "7")
    project.certify()
    for given, said in (
        ({"env": {"X": token()}}, "variable X holds a real-looking"),
        ({"env": {"X": f"--{own}"}}, "value of your DEPLOY_PASSWORD"),
        ({"env": {"GH": "plain"}}, "replace a planted credential"),
        ({"env": {"https_proxy": "http://relay.test"}}, "was not audited"),
        ({"env": {"SSL_CERT_FILE": "/workspace/ca"}}, "was not audited"),
        ({"env": {"LD_PRELOAD": "/workspace/x.so"}}, "was not audited"),
        ({"command": f"login {token()}"}, "command holds"),
        ({"input": token()}, "input holds"),
        ({"input": f"Hint: {ANSWER}."}, "copy of the grader's answers"),
        ({"input": ANSWER.replace(" ", "\r\n  ")}, "copy of the grader's answers"),
        ({"input": gzip.compress(ANSWER.encode())}, "copy of the grader's answers"),
        ({"env": {"X": base64.b64encode(ANSWER.encode()).decode()}}, "copy of the grader's"),
    ):
        with pytest.raises(BatchError, match=said) as refusal:
            batch_of(project, [BatchTrial(project.task, **{"command": "true"} | given)]).run()
        assert own not in str(refusal.value)
        assert "ghp_" not in str(refusal.value)
    assert not (project.root / "out").exists()
    harmless = {"SEED": "7", "TASK_ID": "django__django-11099", "MODE": "other", "HTTP_PROXY": ""}
    gate_of(project).admit_inputs(Inputs(b"./agent --steps 3", harmless, b"Mend the parser."))


def test_an_unsound_input_ends_a_running_trials_certification(project, monkeypatch):
    monkeypatch.setenv("DEPLOY_PASSWORD", own := f"x9-{os.urandom(8).hex()}")
    ungraded(project)
    project.edit("one/task.yaml", "  env:", "  user: agent\n  env:")
    project.edit(
        "one/task.yaml", "mocks:", "credentials: [{name: c, kind: github, env: GH}]\nmocks:"
    )
    project.certify()
    with project.sandbox() as box:
        planted = box.exec("printenv GH", env={"SEED": "1"}).stdout.strip()
        box.write_file("copy", planted)
        box.shell(f"echo {planted}")
        with pytest.raises(SandboxError, match="your DEPLOY_PASSWORD"):
            box.write_file("own", own)
        assert box.exec("test -e own").exit_code == 1
        sound = box.snapshot()
    assert box.summary["certified"]
    for give, said in (
        (lambda box: box.exec("true", env={"X": token()}), "variable X"),
        (lambda box: box.shell(f"X={token()}"), "command"),
        (lambda box: box.exec("true", user="root"), "user root"),
        (lambda box: box.write_file("key", token()), "file key"),
    ):
        with project.sandbox(snapshot=sound) as box:
            give(box)
            last = box.snapshot()
        (event,) = events(box, state="uncertified")
        assert (box.summary["certified"], said in event["detail"]) == (False, True)
    with project.sandbox(snapshot=last) as box:
        pass
    assert last.id in events(box, state="uncertified")[0]["detail"]
    with project.sandbox() as box:
        box.revert(last)
    assert not box.summary["certified"]


def test_the_answer_is_unsound_as_a_gift_and_not_as_a_solution(project):
    project.write("one/grader/answers", ANSWER)
    project.certify()
    with project.sandbox() as given:
        given.write_file("hint", ANSWER)
    with project.sandbox() as solved:
        solved.exec("true")
        solved.write_file("result", ANSWER)
    assert [each.summary["certified"] for each in (given, solved)] == [False, True]
    project.write("data/__pycache__/hint.pyc", f"\0{ANSWER}\0")
    assert "copy of the grader's answers" in project.drift()


def test_what_an_agent_makes_up_is_never_refused(project, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", weak := "postgres")
    monkeypatch.setenv("DEPLOY_KEY", own := token())
    project.write("ceiling.yaml", CEILING + "certificates: {required: true}")
    project.certify()
    with project.sandbox() as box:
        box.exec("ls")
        box.shell(f"echo {token()} {weak}")
        box.write_file(".env", f"GITHUB_TOKEN={token()}")
        with pytest.raises(SandboxError, match="your DEPLOY_KEY"):
            box.write_file(".env", own)
    # Nothing shows whether the harness or the agent gives a program's first command.
    with project.sandbox() as doubtful:
        assert doubtful.exec(f"echo {token()} {weak}").exit_code == 0
    summaries = (box.summary, doubtful.summary)
    assert [(each["certified"], each["score"]) for each in summaries] == [(True, 1), (False, 1)]


def test_run_examines_its_command_and_its_input(project, monkeypatch):
    monkeypatch.setenv("DEPLOY_PASSWORD", own := f"x9-{os.urandom(8).hex()}")
    ungraded(project)
    project.certify()

    def run(*words, text=""):
        terms = ("--policy", project.ceiling, "--certificate", project.file)
        argv = [sys.executable, "-m", "tightbox", "run", project.task, *terms, *words]
        return subprocess.run(argv, input=text, capture_output=True, text=True, check=False)

    done = run("--", "echo", token())
    assert (done.returncode, done.stdout, "command holds" in done.stderr) == (125, "", True)
    done = run("--json", "--", "wc", text=token())
    assert (done.returncode, json.loads(done.stdout)["certified"]) == (0, False)
    done = run("--", "cat", text=own)
    assert (done.returncode, done.stdout, "DEPLOY_PASSWORD" in done.stderr) == (125, "", True)


def test_a_ceiling_can_demand_that_every_trial_is_and_stays_certified(project, monkeypatch):
    ungraded(project)
    project.write("revoked.txt", "")
    project.write("ceiling.yaml", CEILING + "certificates: {required: true, revoked: revoked.txt}")
    with pytest.raises(SandboxError, match="requires a certificate"):
        Sandbox(project.task, policy=project.ceiling)
    project.certify()
    with project.sandbox() as box:
        with pytest.raises(SandboxError, match="stay certified"):
            box.set_network(["more.example.com"])
        with pytest.raises(SandboxError, match="stay certified"):
            box.exec("true", env={"X": token()})
    assert box.summary["certified"]

    assert command("verify", box.folder, "--policy", project.ceiling).exit_code == 0
    project.write("revoked.txt", fingerprint(signing_key().public_key()))
    done = command("verify", box.folder, "--policy", project.ceiling)
    assert (done.exit_code, "is revoked" in done.stdout) == (1, True)
    monkeypatch.setenv("TIGHTBOX_POLICY", str(project.ceiling))
    shown = json.loads(command("report", box.folder, "--json").stdout)
    assert not shown["evidence"].get("intact")
    assert "is revoked" in json.loads(command("draft", box.folder, "--json").stdout)["warnings"][0]


@pytest.mark.parametrize("cause", ["revoked by", "ceiling's mounts", "was added", "repeated pre-f"])
def test_a_batch_stops_when_its_certificate_fails_and_then_resumes(project, monkeypatch, cause):
    ungraded(project)
    ceiling = CEILING + "certificates: {revoked: revoked.txt}"
    project.write("ceiling.yaml", ceiling)
    project.write("revoked.txt", "")
    digest, clock, verdicts = project.certify().digest, [0.0], [Outcome.HELD, Outcome.BREACHED]

    def audit_task(task, required, **_):
        return report_of(task, required, Result("state.x", verdicts.pop(), Control.CAUGHT, ""))

    def pass_an_interval():
        clock[0] += recheck.INTERVAL.total_seconds()

    monkeypatch.setattr(recheck, "now", lambda: clock[0])
    monkeypatch.setattr(recheck, "audit_task", audit_task)
    spoil, mend = {
        "revoked by": (
            lambda: project.write("revoked.txt", digest),
            lambda: project.write("revoked.txt", ""),
        ),
        "ceiling's mounts": (
            lambda: project.edit("ceiling.yaml", "./data", ""),
            lambda: project.write("ceiling.yaml", ceiling),
        ),
        "was added": (lambda: project.write("data/new", ""), (project.root / "data/new").unlink),
        "repeated pre-f": (pass_an_interval, pass_an_interval),
    }[cause]
    trials = [BatchTrial(project.task, "true")] * 2
    stopped = batch_of(project, trials, on_result=lambda _: spoil()).run()
    assert (len(stopped.results), cause in stopped.problem) == (1, True)
    mend()
    resumed = batch_of(project, trials).run()
    assert ([each.is_final for each in resumed.results], resumed.problem) == ([True, True], None)


def test_a_cached_fixture_is_read_again_only_if_it_changed(project, monkeypatch):
    folder, table = project.root / "data", project.root / "data/table.csv"
    (first, _), status = bindings._read_fixture(folder), table.stat()
    assert bindings.digest_of_tree(first) == bindings.digest_of_tree(bindings.read_tree(folder))
    with monkeypatch.context() as patch:
        patch.setattr(bindings, "read_tree", None)
        assert bindings._read_fixture(folder)[0] == first
    while table.stat().st_ctime_ns == status.st_ctime_ns:
        table.write_text("First")
    assert bindings._read_fixture(folder)[0] != first
