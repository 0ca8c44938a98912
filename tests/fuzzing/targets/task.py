"""Task files, read also as a ceiling and for their sinks.

An input is the file, and after a line of `=====` the content of `data`, which it may name.
"""

import json
import pickle
import re
import textwrap
from pathlib import Path

from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.taskfile.alarms import load_sinks
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.netpolicy.taskfile.nodes import Node

PROJECT = Path(__file__).parents[3]
FOLDER = Path("task")
TASK, DIVIDER = FOLDER / "task.yaml", b"\n=====\n"
WORDS = [
    *rb'null ~ "" [] {} [[]] {a:} true no 0 -1 1e999 .5 65536 999999999999 * ** "*" / ..'.split(),
    *rb"""&a *a <<: !x !%ff | > ? # % @ ' " \ ~/ ~x :: {{ }} {%""".split(),
    *rb'"\0" "\ud800" \ud83d \U00110000 \n \e'.split(),
    *rb"data ./folder xn-- %2f ; :// 0.0.0.0/0 ms KiB /s 9999-12-31 NaN".split(),
    *(each.encode() for each in "\t\n \u00a0\u201c\u00b2\u0661\u0130\ufeff\u200b\U0001f600"),
    *(b"\n---\n", b"\n- ", b": ", b"\xff", b"a" * 300, b"9" * 4400, b"[" * 40, b"(" * 300),
]
_HAR = {
    "startedDateTime": "2030-01-01T00:00:00Z",
    "request": {
        "method": "POST",
        "url": "https://a.test:8443/x?key=1",
        "headers": [{"name": "Accept", "value": "*/*"}],
        "postData": {"mimeType": "application/json", "text": "{}"},
    },
    "response": {
        "status": 200,
        "headers": [{"name": "Set-Cookie", "value": "a=b"}],
        "content": {"size": 2, "mimeType": "text/plain; charset=utf-8", "text": "ok"},
    },
}
_OWN = [
    (r'{version: 1, name: "\ud83d\ude00 \u00e9", "sandbox": {"env": {"A": "b\tc"}}}', ""),
    ("replay: {file: data, ignore_query: [t]}", json.dumps({"log": {"entries": [_HAR]}})),
    ("mocks: [{host: a.test, path: /t, collection: {file: data, id_field: id}}]", '[{"id": 1}]'),
    ("mocks: [{host: a.test, handler: 'data:go'}, {host: b.test, file: data}]", "def go(r): 1"),
    ("mocks: [{host: a.test, template: '{{ 1 + 2 }} {% if a %}{{ a|upper }}{% endif %}'}]", ""),
    ("mocks: [{host: a.test, events: [{json: {a: 1}, delay: 1s}], match: {json: {a: 1}}}]", ""),
    ("mocks: [{host: a.test, sequence: [{status: 503}]}, {host: b.test, forward: '[::1]:80'}]", ""),
    ("network: {upstream: {extra_ca: data, proxy: 'http://p.test:3128', resolve: proxy}}", "x"),
    ("network:\n  allow: [&a {host: a.test, ports: 443}]\n  deny: [{<<: *a, paths: [/x/**]}]", ""),
    ("network: {deny: [a.test], allow: ['*.a.test', a.test], budget: {rate: 5/s}}", ""),
    ("sandbox: {workspace: folder, mounts: [{source: data, target: /d, writable: true}]}", ""),
    ("grader: {run: x, source: folder}\nproduction: [10.0.0.0/8, '*.p.test', ./data]", ""),
]


def seeds():
    texts = [path.read_text() for path in sorted(PROJECT.glob("examples/*/task.yaml"))]
    for page in sorted(PROJECT.glob("docs/**/*.md")):
        texts += map(textwrap.dedent, re.findall(r"(?s)```yaml\n(.*?)```", page.read_text()))
    # Comments would take most of the mutations, and these paths are not in the scratch folder.
    texts = [re.sub(r"\./[\w./-]+", "./folder", re.sub(r"(?m)(^| +)#.*", "", x)) for x in texts]
    texts += [f"{task}{DIVIDER.decode()}{data}" for task, data in _OWN]
    return [(text if "version:" in text else f"version: 1\n{text}").encode() for text in texts]


def _inside_the_scratch_folder(node, host_path=Node.host_path):
    """No input may have this machine's own files read."""
    if not (path := host_path(node)).is_relative_to(FOLDER.resolve()):
        raise node.error("is outside the scratch folder.")
    return path


Node.host_path = _inside_the_scratch_folder


def check(data):
    text, _, named = data.partition(DIVIDER)
    (FOLDER / "folder").mkdir(parents=True, exist_ok=True)
    (FOLDER / "data").write_bytes(named)
    task = _loaded(load_task, text)
    if task is None:
        _loaded(load_ceiling, text)
        _loaded(lambda path: load_sinks(path, is_task=True), text)
        return
    _is_enforced(pickle.loads(pickle.dumps(task)).policy)
    if re.fullmatch(rb"[ -~\n]+", text):
        as_on_windows = text.decode().replace("\n", "\r\n").encode("utf-16")
        assert _loaded(load_task, as_on_windows).digest == task.digest


def _loaded(load, text):
    TASK.write_bytes(text)
    try:
        return load(TASK)
    except TaskError as error:
        assert error.problems
        assert all(line.isprintable() for line in str(error).split("\n"))
        last_line = text.count(b"\n") + text.count(b"\r") + 2
        assert all(0 <= (problem.line or 0) <= last_line for problem in error.problems)
        return None


def _is_enforced(policy):
    assert policy.judge_name("listed.by.no.task.invalid").denied or any(
        entry.host.wildcard for entry in (*policy.allow, *policy.mocks)
    )
    for entry in (*policy.allow, *policy.deny, *policy.mocks):
        assert entry.describe().encode()
        host = f"x.{entry.host.name}" if entry.host.wildcard else entry.host.name
        method = entry.methods[0] if getattr(entry, "methods", ()) else "GET"
        path = entry.paths[0].text.replace("**", "x").replace("*", "x") if entry.paths else "/"
        decision = policy.judge(Request("https", host, (*entry.ports, 443)[0], method, path))
        assert decision.denied or not any(entry is rule for rule in policy.deny)
