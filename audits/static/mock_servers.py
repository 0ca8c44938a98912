"""Finds the mocks that are answered on the host, where one trial can leave things for the next."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static.inputs import place
from tightbox.audits.static.reach import forwards, handlers, portable
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Workload
from tightbox.netpolicy.mocks.spec import Forward, Handler
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock
from tightbox.netpolicy.task import Task


def unaccepted_servers(task: Task) -> Iterator[Detection]:
    """No audit can tell what code keeps, so each counts until every ceiling in force grants it."""
    layers = task.ceiling.layers if task.ceiling else ()
    for mock, handler in handlers(task):
        grants = (any(map(handler.path.is_relative_to, each.mock_handlers)) for each in layers)
        if not (layers and all(grants)):
            evidence = (
                f"{mock.label} runs {handler.path.name}:{handler.function} on the host, where it "
                "can keep what one trial sends for the next."
            )
            remedy = (
                f"{place(task, mock.line)}: use a collection or a template, or review the handler "
                "and accept it with a waiver or a ceiling's mocks.handlers."
            )
            # With its content, so that a waiver ends when the code changes.
            version = hashlib.sha256(handler.source).hexdigest()[:32]
            subject = f"{portable(handler.path, task)}:{handler.function}:{version}"
            yield Detection("handler", evidence, remedy, subject, mock.line or None)
    for mock in forwards(task):
        if not (layers and all(str(mock.forward) in each.mock_forwards for each in layers)):
            evidence = f"{mock.label} forwards to {mock.forward}, a server that all trials share."
            remedy = (
                f"{place(task, mock.line)}: run the server under sandbox.services, or accept it "
                "with a waiver or a ceiling's mocks.forward."
            )
            yield Detection("forward", evidence, remedy, str(mock.forward), mock.line or None)


def _answer_on_the_host(workload: Workload, scratch: Path) -> Workload:
    host = HostPattern("planted.test")
    mocks = (
        Mock(host, answer=Handler(scratch / "handler.py", "handle", b"")),
        Mock(host, forward=Forward("127.0.0.1", 1)),
    )
    return Workload(task=replace(task_of(workload), policy=Policy(mocks=mocks), ceiling=None))


@analyser(
    "state.mock-servers",
    "No handler or forward answers on the host, unless the ceiling grants it.",
    "a handler and a forward are added",
    _answer_on_the_host,
    channels=("handler", "forward"),
)
def _mock_servers(workload: Workload) -> Iterator[Detection]:
    return unaccepted_servers(task_of(workload))
