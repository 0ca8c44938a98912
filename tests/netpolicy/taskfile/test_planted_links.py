"""A link that a workload leaves in a writable mount must not steer the next trial's paths."""

import pytest

from tightbox.netpolicy.errors import TaskError

TASK = """
sandbox:
  mounts: [{source: out, target: /out, writable: true}, {source: SOURCE, target: /data}]
"""


@pytest.mark.parametrize("source", ["out/data", "out/data/inner", "alias"])
def test_a_path_through_such_a_link_is_refused(trials, tmp_path, source):
    for name in ("out/data/inner", "private/inner"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "alias").symlink_to("out/data")
    assert trials.load(TASK.replace("SOURCE", source)).sandbox.mounts
    (tmp_path / "out/data").rename(tmp_path / "out/old")
    (tmp_path / "out/data").symlink_to(tmp_path / "private")
    with pytest.raises(TaskError, match="a link in a writable mount"):
        trials.load(TASK.replace("SOURCE", source))
