"""A stock Debian image passes the pre-flight, for every kind of caller."""

import json
from pathlib import Path

from tests.images.bases import base_image
from tests.lab.boxes import AS_ROOT
from tests.lab.images import write_layout


def preflight(person):
    person.task(f"sandbox: {{image: '{base_image('python')}', user: agent}}")
    done = person.tightbox("preflight", "task.yaml", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_a_stock_image_holds(me):
    assert preflight(me)["image"].startswith("sha256:")


if AS_ROOT:

    def test_the_layers_of_real_trials_are_compared_too(subordinate):
        subordinate.task(f"sandbox: {{image: '{write_layout(subordinate.folder / 'image')}'}}")
        assert subordinate.tightbox("build", "task.yaml").returncode == 0
        layers = Path(subordinate.env["XDG_CACHE_HOME"]).glob("*/layers/*/files/home/agent")
        (entry,) = (e.parents[2] for e in layers if e.stat().st_uid != subordinate.uid)
        assert subordinate.tightbox("preflight", "task.yaml").returncode == 0
        # With a new stamp, the cache itself takes the entry for whole.
        subordinate.python(f"""
            import pathlib
            from tightbox.sandboxes.stamps import write_stamp
            pathlib.Path("{entry}/files/etc/group").write_text("changed")
            write_stamp(pathlib.Path("{entry}"))
        """)
        done = subordinate.tightbox("preflight", "task.yaml")
        assert "layer 1 of the image, /etc/group was changed" in " ".join(done.stdout.split())
