"""A caller's mistake is named before anything is done."""

import inspect
import pickle
from unittest.mock import AsyncMock, Mock

import pytest

from tightbox import Sandbox


def test_a_bad_argument_is_named_and_changes_nothing(boxes):
    with boxes.new() as box:
        job = box.spawn("sleep 60")
        for mistake, error, message in (
            (lambda: box.read_file("a", max_bytes=None), TypeError, "max_bytes is None"),
            (lambda: box.read_file("a", max_bytes=1.5), TypeError, "whole number"),
            (lambda: box.read_file("a", max_bytes=-1), ValueError, "max_bytes is -1"),
            (lambda: box.write_file("a", "", mode="755"), TypeError, "such as 0o755"),
            (lambda: box.write_file("a", "", mode=True), TypeError, "mode is True"),
            (lambda: box.write_file("a", "", mode=-1), ValueError, "mode is -1"),
            (lambda: box.write_file("a", "", mode=0o10000), ValueError, "to 0o7777"),
            (lambda: box.exec("touch a", user=-1), ValueError, "user is -1"),
            (lambda: box.exec("touch a", user=["root"]), TypeError, "a name, or a number"),
            (lambda: box.exec("touch a", env=["A=b"]), TypeError, "env must map"),
            (lambda: box.exec("touch a", timeout=True), ValueError, "timeout is True"),
            (lambda: box.exec("touch a", on_output=[]), TypeError, "on_output must be a function"),
            (lambda: box.shell("touch a", name=[]), TypeError, "name must be text"),
            (lambda: job.wait("1"), ValueError, "timeout is '1'"),
            (lambda: job.wait(0), TimeoutError, None),
            (lambda: boxes.new(on_alarm=[]), TypeError, "on_alarm must be a function"),
            (lambda: boxes.new(labels=["a"]), TypeError, "labels must map"),
        ):
            with pytest.raises(error, match=message):
                mistake()
        assert box.diff() == []
        box.write_file("a", "", mode=0o400)
        assert box.read_file("a", max_bytes=0) == b""


def test_a_plain_method_looks_plain_to_mocks_and_pickle():
    assert not isinstance(Mock(spec=Sandbox).shell, AsyncMock)
    assert pickle.loads(pickle.dumps(Sandbox.close)) is Sandbox.close
    assert "timeout" in inspect.signature(Sandbox.shell).parameters
