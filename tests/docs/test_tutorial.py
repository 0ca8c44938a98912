"""The tutorial, followed as a reader would follow it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.manual import PROJECT, blocks_of


def shell(me, script):
    env = me.env | {"PATH": f"{Path(me.program).parent}:{me.env['PATH']}"}
    options = me.options(env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return subprocess.run(["sh", "-ec", script], check=False, **options)


@pytest.mark.timeout(480)
def test_the_tutorial_leads_to_a_certificate_that_python_accepts(me):
    installing, *steps = blocks_of(PROJECT / "docs/start/tutorial.md")
    assert "pip install ." in installing.text  # It needs an index, and the suite is installed.
    for step in steps:
        if step.language == "yaml":
            me.write(step.file_name, step.text)
        elif step.language == "sh":
            done = shell(me, step.text)
            assert done.returncode == 0, f"{step}\n{done.stdout}\n{done.stderr}"
        else:
            assert step.text in done.stderr, step
    assert done.stdout.endswith("certified\n")

    # This example needs a certificate, and a second audit would double the time.
    page = PROJECT / "docs/guides/certification.md"
    (example,) = [block.text for block in blocks_of(page) if block.language == "python"]
    key = me.home / ".local/share/tightbox/keys/signing-key.pub.pem"
    shutil.copy(key, me.folder / "signer.pub.pem")
    me.write("test_example.py", f"{example}\n\ndef test_anything():\n    pass\n")
    done = shell(me, f"{sys.executable} -m pytest -q test_example.py")
    assert "1 passed" in done.stdout, done.stdout

    task = (me.folder / "task.yaml").read_text()
    me.write("task.yaml", task.replace("  allow:\n", "  allow:\n    - new.example.com\n", 1))
    for command in steps[-1].text.splitlines():
        done = shell(me, command)
        assert done.returncode != 0
        assert "new.example.com" in done.stdout + done.stderr
