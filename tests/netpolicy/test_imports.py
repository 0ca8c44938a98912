"""Every cold run pays for what these steps import."""

import subprocess
import sys
from importlib.util import find_spec

PLAIN_RUN = """
import sys
from pathlib import Path
from tightbox.evidence.keys import signing_key
from tightbox.evidence.log import LogWriter
from tightbox.evidence.seal import seal
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.netpolicy.urls import request_for

folder = Path(sys.argv[1])
policy = load_task(folder / "task.yaml").policy
assert not policy.judge(request_for("GET", "https://a.test/v1/x")).denied
with open(folder / "events.jsonl", "wb") as file:
    log = LogWriter(file.fileno(), "trial")
    log.append("lifecycle", "info")
seal(folder, {}, log.position, signing_key())
print(*sys.modules)
"""
UNNEEDED = ("jinja2", "publicsuffixlist", "sqlite3")


def test_a_plain_task_is_loaded_judged_and_sealed_without_what_it_does_not_use(tmp_path):
    (tmp_path / "task.yaml").write_text(
        "version: 1\nnetwork: {allow: [{host: a.test, methods: [GET], paths: [/v1/**]}]}"
    )
    imported = subprocess.check_output([sys.executable, "-c", PLAIN_RUN, tmp_path], text=True)
    assert "tightbox.evidence.log" in imported.split()
    assert all(map(find_spec, UNNEEDED))
    assert not set(UNNEEDED).intersection(imported.split())
