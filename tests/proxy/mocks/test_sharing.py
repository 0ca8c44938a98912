"""A recording, or a mock's large body, is held once however many trials use it."""

import gc
import json
import mmap
import os
import pickle
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from tests.lab.callers import eventually
from tests.proxy.mocks.calling import get, make
from tightbox.audits.certificates.settings import settings_of
from tightbox.netpolicy.mocks import replay
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.taskfile import files, mocks
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.proxy.config import PolicyChange
from tightbox.system.sealed import Span, pickle_without

TASK = "replay: calls.har", "mocks: [{host: files.test, file: large.txt}]"


def recording(replies):
    """From each request's target and body to its reply."""
    entries = [
        {
            "request": {"method": "POST" if body else "GET", "url": f"https://api.test{target}"}
            | {"postData": {"text": body}},
            "response": {"status": 200, "content": {"text": text}},
        }
        for (target, body), text in replies.items()
    ]
    return json.dumps({"log": {"entries": entries}})


@pytest.fixture
def bodies(boxes):
    recorded, served = os.urandom(200_000).hex(), os.urandom(200_000).hex()
    boxes.write("calls.har", recording({("/", ""): recorded}))
    boxes.write("large.txt", served)
    return [recorded, served]


def mappers_of(inodes):
    found = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            lines = (each.split() for each in maps.read_text().splitlines() if "memfd:" in each)
            found |= {(int(maps.parent.name), int(e[4])) for e in lines if int(e[4]) in inodes}
    return found


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_trials_share_lent_files_which_go_with_their_last_user(boxes, bodies, no_collector):
    with ExitStack() as stack:
        opened = [stack.enter_context(boxes.new(*TASK)) for _ in range(2)]
        opened[0].set_network(["other.test"], keep_processes=True)
        for box in opened:
            answers = make(box, get("https://api.test/"), get("https://files.test/"))
            assert [each.text for each in answers] == bodies
        fds = [each.fileno() for each in load_task(boxes.task(*TASK)).policy.lent_files]
        inodes = {os.fstat(fd).st_ino for fd in fds}
        assert {inode for pid, inode in mappers_of(inodes) if pid != os.getpid()} == inodes
        for change in (
            lambda fd: os.pwrite(fd, b"x", 0),
            lambda fd: os.ftruncate(fd, 0),
            lambda fd: mmap.mmap(fd, 1),
        ):
            for fd in fds:
                with pytest.raises(PermissionError):
                    change(fd)
    assert eventually(lambda: {pid for pid, _ in mappers_of(inodes)} == {os.getpid()})
    del opened, box
    assert eventually(lambda: not mappers_of(inodes))


def test_only_a_file_that_changed_is_read_again(boxes, bodies, monkeypatch):
    monkeypatch.setattr(files, "_SETTLED_SECONDS", -1)
    first = load_task(path := boxes.task(*TASK))
    with monkeypatch.context() as patched:
        patched.setattr(files.hashlib, "file_digest", None)
        patched.setattr(mocks, "read_har", None)
        again = load_task(path)
    assert (again.digest, again.policy.lent_files) == (first.digest, first.policy.lent_files)
    boxes.write("large.txt", "new" * 5000)
    changed = load_task(path)
    assert changed.digest != first.digest
    assert changed.policy.mocks[0].body == b"new" * 5000


def test_a_fresh_file_is_not_known_by_its_stamp(boxes, bodies, monkeypatch):
    monkeypatch.setattr(files, "_SETTLED_SECONDS", 3600)
    monkeypatch.setattr(files, "_digests", remembered := {})
    assert load_task(boxes.task(*TASK)).policy.mocks[0].body == bodies[1].encode()
    assert not remembered


def test_a_shared_body_has_the_digests_of_its_bytes(boxes, bodies, monkeypatch):
    shared = load_task(path := boxes.task(*TASK))
    monkeypatch.setattr(files, "_SMALLEST_SHARED", 10**6)
    plain = load_task(path)
    assert [type(each.policy.mocks[0].body) for each in (shared, plain)] == [Span, bytes]
    assert shared.digest == plain.digest
    assert settings_of(shared, "salt") == settings_of(plain, "salt")


def test_a_pickle_carries_the_content_but_a_change_of_rules_does_not(boxes, bodies):
    policy = load_task(boxes.task(*TASK)).policy
    assert len(pickle.dumps(PolicyChange.between(policy, policy.with_rules((), ())))) < 5000
    pickled = pickle.dumps(policy)
    del policy
    gc.collect()
    policy = pickle.loads(pickled)
    assert policy.replay.exchange(0).reply.body == bodies[0].encode()
    assert policy.mocks[0].body == bodies[1].encode()


def test_a_request_is_compared_only_with_entries_that_start_and_end_like_it(boxes, monkeypatch):
    replies = {(f"/?id={n}&zone=[redacted]", ""): "a" for n in range(200)}
    replies |= {("/", f'{{"key": "[redacted]", "n": {n}}}'): "b" for n in range(200)}
    boxes.write("calls.har", recording(replies))
    find = load_task(boxes.task(TASK[0])).policy.replay.find
    compared, fits = [], replay._fits
    monkeypatch.setattr(replay, "_fits", lambda *pair: compared.append(pair) or fits(*pair))
    read = Request("https", "api.test", 443, "GET", "/?zone=x&id=150")
    post = replace(read, method="POST", target="/", has_body=True, body=b'{"n":7,"key":"k"}')
    assert (find(read), find(post)) == (150, 207)
    assert find(replace(read, target="/?id=999&zone=x")) == "no entry has this method and URL"
    assert find(replace(post, body=b'{"n":999,"key":"k"}')) == "it was recorded with another body"
    assert len(compared) == 2


def test_many_mocks_are_unpickled_once_and_outlast_the_first_borrower(boxes, bodies):
    listed = (f"{{host: files.test, path: /{n}, file: large.txt}}" for n in range(100))
    policy = load_task(boxes.task(f"mocks: [{', '.join(listed)}]")).policy
    (lent,) = policy.lent_files
    first, second = (pickle.loads(pickle_without(policy, [lent])) for _ in range(2))
    assert first.mocks[99] is second.mocks[99]
    for each in (first, second):
        each.lent_files[0].borrow(os.dup(lent.fileno()))
    first.lent_files[0].give_back()
    assert second.mocks[99].body == bodies[1].encode()
    second.lent_files[0].give_back()
    assert not second.lent_files[0].view
