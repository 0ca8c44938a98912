"""The declared keys are those that are read, and their schemas agree with the readers."""

import json
import shutil

import pytest
import yaml
from jsonschema import Draft7Validator

from tests.docs.manual import PROJECT, blocks_in
from tests.netpolicy.task_files import complaint, load
from tests.netpolicy.taskfile.test_load import REFERENCE
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.netpolicy.taskfile.nodes import Section, Source, node_of
from tightbox.netpolicy.taskfile.scalars import read_size
from tightbox.netpolicy.taskfile.schema import json_schema
from tightbox.sandboxes.spec import ResolvedLimits

RELEASED = PROJECT / "tests/released/v1"
TABLES = {"task": keys.TASK, "ceiling": keys.CEILING}
VALIDATORS = {name: Draft7Validator(json_schema(name, table)) for name, table in TABLES.items()}
SAMPLES = [
    path
    for path in sorted([*RELEASED.glob("*/*.yaml"), *PROJECT.glob("examples/*/task.yaml")])
    if not path.name.startswith("compose")
]
# Each mapping that has defaults, with only what it needs.
LEAST = """
    version: 1
    sandbox: {backend: docker, image: a, mounts: [{source: ., target: /a}], services: [{run: a}],
      limits: {}}
    network: {allow: [{host: a.test, faults: [{reset: true}]}], deny: [{host: b.test}],
      upstream: {proxy: "p.test:1"}}
    mocks:
      - {host: m.test, sequence: [{}]}
      - {host: m.test, path: /a, collection: {}}
      - {host: m.test, handler: {run: "handler.py:handle"}}
    replay: {file: recording.har}
    setup: {run: a, limits: {}}
    grader: {run: a, limits: {}}
    responses: [{action: pause}]
    patterns: {}
    alarms: [{file: a}]
"""


class EditorLoader(yaml.SafeLoader):
    """An editor reads YAML 1.2, in which dates and `no` are text."""


EditorLoader.add_constructor("tag:yaml.org,2002:timestamp", EditorLoader.construct_scalar)
EditorLoader.add_constructor(
    "tag:yaml.org,2002:bool",
    lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value),
)


def objections(text, kind="task"):
    loader = EditorLoader(text)
    return [error.message for error in VALIDATORS[kind].iter_errors(loader.get_single_data())]


def kind_of(name):
    return "ceiling" if name.startswith("ceiling") else "task"


def inner(key):
    form = key.form[0] if isinstance(key.form, list) else key.form
    return form if isinstance(form, dict) else {}


def declared(table, prefix=""):
    for name, key in table.items():
        yield prefix + name, name, key
        yield from declared(inner(key), f"{prefix}{name}.")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "tasks", tmp_path / "tasks")


def test_every_declared_key_is_read(folder, monkeypatch):
    """The released samples use every key so far. Write a newer key into a file in `folder`."""
    waiver = "finding: 'a.b:c', reason: r, owner: o, expires: 2030-01-31"
    limits = "time: 1h, cpus: 1, memory: 1GiB, disk: 1GiB, processes: 9, output: 1MiB"
    (folder / "newer.yaml").write_text(f"version: 1\nwaivers: [{{{waiver}}}]")
    (folder / "open.yaml").write_text(
        "version: 1\nnetwork: {open: true}\nsetup: {run: a, open: true}\n"
        "grader: {run: a, sees: machine}\nsandbox: {storage: disk}"
    )
    (folder / "ceiling-open.yaml").write_text(
        "version: 1\nnetwork: {open: true}\nsetup: {open: true}"
    )
    (folder / "range.yaml").write_text("version: 1\nnetwork: {synthetic_range: 28.0.0.0/16}")
    (folder / "agent.yaml").write_text(
        "version: 1\nagent: codex\nsandbox: {sudo: true, workdir: /a}"
    )
    (folder / "ceiling-newer.yaml").write_text(f"""
        version: 1
        sandbox: {{tier: gvisor, runtime: runsc, image: a, build: true, sudo: true,
          limits: {{{limits}, artifacts: 1MiB}}}}
        setup: {{limits: {{}}}}
        grader: {{limits: {{}}}}
        alarms: [{{file: a}}]
        certificates: {{required: true, keys: a, revoked: b}}
        waivers: [{{{waiver}, tasks: [a/]}}]
    """)
    read, get = set(), Section.__getitem__

    def recording(section, name):
        read.add((name, section.keys[name]))
        return get(section, name)

    monkeypatch.setattr(Section, "__getitem__", recording)
    for path in folder.glob("*.yaml"):
        if not path.name.startswith("compose"):
            (load_ceiling if kind_of(path.name) == "ceiling" else load_task)(path)
    everything = [*declared(keys.TASK), *declared(keys.CEILING, "ceiling.")]
    assert [path for path, name, key in everything if (name, key) not in read] == []


def test_a_key_that_is_not_declared_cannot_be_read(tmp_path):
    section = node_of({}, Source(tmp_path), "budget").section(keys.BUDGET)
    for attempt in (lambda: "a" in section, lambda: section["a"], lambda: section.each("a", str)):
        with pytest.raises(KeyError):
            attempt()


def test_stating_a_declared_default_changes_nothing(folder):
    def stated(value, table):
        if isinstance(value, list):
            return [stated(each, table) for each in value]
        if not table:
            return value
        # Stating another limit makes it binding, so those are compared below.
        names = ["time"] if "time" in table else table
        defaults = {name: table[name].default for name in names if table[name].default is not None}
        if "sequence" in table:
            del defaults["status"]  # It cannot stand beside these answers.
        return defaults | {name: stated(each, inner(table[name])) for name, each in value.items()}

    def digest(document):
        (folder / "task.yaml").write_text(json.dumps(document))
        return load_task(folder / "task.yaml").digest

    least = yaml.safe_load(LEAST)
    assert digest(full := stated(least, keys.TASK)) == digest(least)
    assert full["responses"] == [{"action": "pause", "severity": "high", "count": 1, "hold": "1h"}]


@pytest.mark.parametrize("name", ["cpus", "memory", "disk", "processes", "artifacts"])
def test_a_limits_declared_default_is_the_one_enforced(tmp_path, name):
    default = node_of(keys.SANDBOX_LIMITS[name].default, Source(tmp_path), name)
    assert read_size(default) == getattr(ResolvedLimits(), name)


def test_every_key_has_a_sentence_and_is_in_the_reference():
    page = REFERENCE.read_text()
    for path, name, key in (*declared(keys.TASK), *declared(keys.CEILING)):
        assert key.description.endswith("."), path
        assert f"{name}`" in page or f"{name}." in page, path


@pytest.mark.parametrize("kind", TABLES)
def test_the_schema_is_valid(kind):
    Draft7Validator.check_schema(VALIDATORS[kind].schema)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_samples_fit_the_schema(path):
    assert objections(path.read_text(), kind_of(path.name)) == []


def test_the_manuals_examples_fit_the_schema():
    for block in (block for block in blocks_in("yaml") if block.file_name != "compose.yaml"):
        assert objections(f"version: 1\n{block.text}", kind_of(block.file_name)) == [], block


@pytest.mark.parametrize(
    "body",
    [
        "name: 1.10\nsandbox:\nnetwork:\nsetup:\ngrader:\nmocks:\ncredentials:\npatterns:\nalarms:",
        "Network: {On-Deny: Refuse, allow: [{Host: a.test, ASK: Yes, on_leak: ' kill '}]}",
        "network: {allow: a.test, deny: {host: b.test, port: '80, 443', method: 'get, post'}}",
        "network: {idle_timeout: 1.5, budget: {requests: '7', bytes_sent: 100}, upstream: }",
        "network: {allow: {host: a.test, addresses: , faults: [{cut: true}, {delay: [1, 2s]}]}}",
        "sandbox: {env: A=1, services: true, tools: 7, limits: {cpus: .5}, mounts: }",
        "sandbox: {env: {A: 1, B: no, C: null, D: true}}\nsetup: [true, 1]\ngrader: false",
        "mocks: [{host: a.test, body: , headers: {A: 1, B: [x, 2], C: }, match: {json: }}]",
        "mocks: [{host: a.test, events: [1, a, {json: [1]}]}, {host: a.test, sequence: [~]}]",
        "mocks: [{host: a.test, path: /a, collection: {items: {id: 1}}}, {<<: {host: b.test}}]",
        "patterns: {host-scan: off, loop: false, port_scan: 5}\nresponses: {action: Cut}",
        "credentials: {name: 7, kind: Database_URL, env: A}",
    ],
)
def test_the_schema_accepts_what_the_loader_does(tmp_path, body):
    load(tmp_path, body)
    assert objections(f"version: 1\n{body}") == []


@pytest.mark.parametrize(
    "body",
    [
        "netwrok: {}",
        "network: {alow: []}",
        "network: {on_deny: allow}",
        "network: {allow: [{host: a.test, severity: high}]}",
        "network: {allow: [{host: a.test, preset: pypi}]}",
        "network: {allow: [{ports: 80}]}",
        "network: {allow: [{host: a.test, ask: maybe}]}",
        "network: {allow: [[a.test]]}",
        "network: [a.test]",
        "sandbox: {backend: dockerd}",
        "sandbox: {mounts: [.:/data]}",
        "sandbox: {limits: {processes: 1}}",
        "setup: {run: a, limits: {artifacts: 1}}",
        "grader: [a, b]",
        "credentials: [{name: a, kind: gitlab, env: A}]",
        "mocks: [{host: a.test, status: ok}]",
        "responses: [{action: resume}]",
    ],
)
def test_the_schema_refuses_what_the_loader_does(tmp_path, body):
    assert complaint(tmp_path, body)
    assert objections(f"version: 1\n{body}")


@pytest.mark.parametrize("kind", TABLES)
def test_the_schema_needs_version_1(kind):
    for version in ("1", "1.0", "'1'", "'1.0'"):
        assert objections(f"version: {version}", kind) == []
    for text in ("version: 2", "version: '100'", "version: true", "production: []"):
        assert objections(text, kind)


@pytest.mark.parametrize("body", ["name: a", "mocks: [{host: a.test}]", "waivers: [{owner: a}]"])
def test_a_ceilings_schema_is_its_own(body):
    assert objections(f"version: 1\n{body}", "ceiling")
