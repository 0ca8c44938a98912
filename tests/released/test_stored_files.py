"""What release 0.1.0 wrote is still opened, by the commands that a user would run."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

import tightbox
from tests.lab.boxes import events, output
from tests.lab.trials import TOKEN
from tests.released.samples import MADE_IN, V1, lay_out
from tightbox.audits.certificates.bindings import fit
from tightbox.audits.certificates.certificate import read_certificate
from tightbox.cli.main import app
from tightbox.netpolicy.taskfile.ceiling import load_under

KEY = V1 / "keys" / "signing-key.pub.pem"
WEBHOOK_PORT = 18471
ABOUT_THE_HOST = re.compile(
    r"The (\w+ version|kernel|architecture|caller|mechanism for \w+|host's system) changed"
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for kind in ("state", "data"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))
    return tmp_path


@pytest.fixture
def runs(tmp_path):
    return lay_out(tmp_path / "runs")


@pytest.fixture
def own_key(home):
    shutil.copytree(V1 / "keys", keys := home / "data/tightbox/keys")
    (keys / "signing-key.pem").chmod(0o600)


def command(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_the_first_sealed_trial_verifies():
    found = command("verify", V1 / "trial", "--key", V1 / "trial" / "signer.pub.pem")
    assert found == {"intact": True, "problems": [], "events": 4}


def test_a_private_key_still_signs(own_key, boxes, home):
    with boxes.new(out=home / "trial"):
        pass
    assert command("verify", home / "trial", "--key", KEY)["intact"]


@pytest.mark.parametrize("kind", ["task", "compose", "exec"])
def test_a_certificate_verifies(kind):
    path = V1 / "certificates" / f"{kind}.json"
    assert command("verify", path, "--key", KEY, "--require", "state")["intact"]


def test_a_certificate_fits_its_task_until_a_file_changes(runs, supervisor):
    certificate = read_certificate(V1 / "certificates" / "task.json", KEY)
    task = load_under(runs / "task.yaml", runs / "ceiling.yaml")

    def drift():
        found = fit(certificate, task, ["state"], supervisor).drift
        return [line for line in found if not ABOUT_THE_HOST.match(line)]

    assert drift() == []
    for folder in ("data", "grader", "fixture"):
        (runs / folder / "bin/run").chmod(0o644)
    trees = ("mount at /data", "grader's source", "fixture")
    assert sorted(drift()) == sorted(f"The {each} changed: bin/run was changed." for each in trees)


def test_a_batch_verifies_and_is_reported(home):
    assert command("verify", V1 / "batch", "--key", KEY)["intact"]
    command("report", V1 / "batch", "--key", KEY, "--out", home / "page.html")
    assert "unlisted.test" in (home / "page.html").read_text()


def test_a_batch_resumes_with_nothing_rerun(runs, own_key):
    out = shutil.copytree(V1 / "batch", runs / "batch")
    tightbox.Batch(runs / "trials.jsonl", out, policy=runs / "ceiling.yaml").run()
    assert [each.name for each in out.glob("trials/*/*")] == ["1", "1"]
    for name in ("batch.json", "results.jsonl"):
        assert (out / name).read_bytes() == (V1 / "batch" / name).read_bytes()


def test_a_batch_recovers_its_results_from_their_evidence(runs, own_key):
    out = shutil.copytree(V1 / "batch", runs / "batch")
    (results := out / "results.jsonl").unlink()
    tightbox.Batch(runs / "trials.jsonl", out, policy=runs / "ceiling.yaml").run()
    assert results.read_text() == (V1 / "batch" / "results.jsonl").read_text()


def test_a_new_trial_has_every_key_of_an_old_one(runs, home):
    def keys(value):
        parts = value.items() if isinstance(value, dict) else ()
        return {(name, *rest) for name, part in parts for rest in {(), *keys(part)}}

    first = (runs / "trials.jsonl").read_text().splitlines()[0]
    (runs / "trials.jsonl").write_text(first)
    tightbox.Batch(runs / "trials.jsonl", home / "batch", policy=runs / "ceiling.yaml").run()
    old, new = (
        json.loads((folder / "batch/trials/good/1/trial.json").read_bytes())
        for folder in (V1, home)
    )
    assert keys(old) <= keys(new)
    assert (new["task"], new["score"]) == (old["task"], old["score"])


def test_a_snapshot_in_format_1_opens(boxes, home):
    shutil.copytree(V1 / "snapshots", home / "data/tightbox/snapshots")
    (saved,) = tightbox.list_snapshots()
    boxes.write("fixture/removed", "old\n").chmod(0o644)
    with boxes.new("sandbox: {workspace: ./fixture}\n", TOKEN, snapshot=saved) as fork:
        assert output(fork, "ls; cat link") == "link\nnote\ntoken\nkept\n"
        fork.exec("cat token")
        assert events(fork, type="leak", credential="ci-token")


def test_a_snapshot_on_the_result_of_setup_opens(runs, home):
    shutil.copytree(V1 / "snapshots-after-setup", home / "data/tightbox/snapshots")
    (saved,) = tightbox.list_snapshots()
    with tightbox.Sandbox(runs / "setup.yaml", snapshot=saved) as fork:
        script = "cat built alias; test -x alias && test -d new/empty && test ! -e bin.txt"
        assert output(fork, script) == "built\nkept\n"


def test_a_recording_is_replayed(tmp_path):
    shutil.copy(V1 / "tasks" / "recording.har", tmp_path)
    task = tmp_path / "task.yaml"
    task.write_text((V1 / "runs" / "recorded.yaml").read_text() + "replay: recording.har\n")
    get = "curl -sf http://api.example.test"
    with tightbox.Sandbox(task) as box:
        assert output(box, f"{get}/text?q=1") == "caf\u00e9\n"
        assert output(box, f"{get}/bytes | od -An -N3 -tx1") == " ff 00 62\n"
        assert json.loads(output(box, f"{get}/echo --json '{{\"n\":1}}'")) == {"got": {"n": 1}}


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_undelivered_alarms_are_flushed(runs, home):
    shutil.copytree(V1 / "undelivered" / "trial", runs / "undelivered" / "trial")
    outboxes = shutil.copytree(V1 / "undelivered" / "outboxes", home / "state/tightbox/alarms")
    for path in outboxes.glob("*/*"):
        path.write_text(path.read_text().replace(MADE_IN, str(runs)))
    journals = "".join(path.read_text() for path in outboxes.glob("*/*.journal.jsonl"))
    with HTTPServer(("127.0.0.1", WEBHOOK_PORT), Webhook) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            command("alarms", "flush", "--timeout", "10")
        finally:
            server.shutdown()
    assert {path for path, body in server.seen if b"unlisted.test" in body} == {"/first", "/second"}
    # Each message goes once to each sink, and none is made again from the log.
    assert len(server.seen) == 2 * len(set(re.findall(r"msg_\w+", journals)))
    assert list(outboxes.iterdir()) == []
