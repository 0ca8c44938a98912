"""Each Python name that the manual shows exists, and so does each that release 0.1.0 showed."""

import ast
import builtins
import inspect
import pkgutil
import re
from importlib.util import find_spec

import pytest

import tightbox
from tests.docs.manual import MANUAL, PROJECT, blocks_in, code_spans_of, name_of

# Never remove an entry: programs were written from these. Each has its attributes or keywords.
SANDBOX = """approve close diff events exec folder grade held id open patch pause python read_file
    refuse respond resume revert score set_network shell snapshot spawn summary write_file"""
RELEASED_ATTRIBUTES = {
    "tightbox": """AsyncSandbox AsyncService Batch BatchError BatchTrial Change Chunk EvidenceError
        ExecResult Question Sandbox SandboxError SetupError Snapshot SnapshotError TaskError
        TrialEnded configure find_snapshot list_snapshots load_compose load_task preflight""",
    "tightbox.AsyncSandbox": SANDBOX,
    "tightbox.AsyncService": "exec read_file write_file",
    "tightbox.Batch": "run run_async summary",
    "tightbox.BatchSummary": "counts mean_score results",
    "tightbox.Change": "kind path size type",
    "tightbox.Chunk": "stream text",
    "tightbox.ExecResult": """exit_code fresh limit seconds stderr stderr_bytes stdout stdout_bytes
        timed_out""",
    "tightbox.Job": "done kill output signal wait",
    "tightbox.Patch": "apply_in content directory",
    "tightbox.Preflight": "as_dict drift problems report verdict",
    "tightbox.Question": """body covers_host describe expires host id is_whole method port rule
        target trial""",
    "tightbox.Sandbox": SANDBOX,
    "tightbox.Snapshot": "remove",
    "tightbox.TrialResult": "status",
    "tightbox.audits.reports.html": "html_report",
    "tightbox.audits.reports.junit": "junit_report",
    "tightbox.audits.reports.sarif": "sarif_report",
    "tightbox.audits.statement": "statement",
    "tightbox.inspect": "TightboxConfig containment",
    "tightbox.inspect.TightboxConfig": "certificate evidence key policy require task",
}
OPENING = """ask certificate key labels on_alarm on_ask out policy record record_output replay
    require seed snapshot task workspace"""
RELEASED_KEYWORDS = {
    "tightbox.AsyncSandbox": OPENING,
    "tightbox.Batch": "certificate jobs key on_alarm on_result out policy ray require retries",
    "tightbox.BatchTrial": "id seed",
    "tightbox.Sandbox": OPENING,
    "tightbox.Sandbox.approve": "by note",
    "tightbox.Sandbox.exec": "cwd env input on_output timeout user",
    "tightbox.Sandbox.read_file": "max_bytes user",
    "tightbox.Sandbox.set_network": "allow deny keep_processes",
    "tightbox.Sandbox.shell": "name timeout",
    "tightbox.Sandbox.spawn": "cwd env input timeout user",
    "tightbox.Sandbox.write_file": "mode user",
    "tightbox.configure": "max_sandboxes",
    "tightbox.preflight": "certificate key policy require workspace",
}
# A file, and two labels of containers.
NOT_PYTHON = {"tightbox.yaml", "tightbox.owner", "tightbox.audit-copy"}
API_PAGE = PROJECT / "docs/reference/python-api.md"
CALLBACKS = {"on_alarm", "on_ask"}


def attributes_of(owner):
    """With dataclass fields, and what a class's own code assigns to `self`."""
    names = set(dir(owner))
    for base in getattr(owner, "__mro__", ()):
        names |= set(inspect.get_annotations(base))
        if base.__module__.startswith("tightbox"):
            names |= set(re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(base)))
    return names


def keywords_of(function):
    return set(inspect.signature(function).parameters)


@pytest.mark.parametrize("owner", RELEASED_ATTRIBUTES)
def test_released_names_remain(owner):
    assert set(RELEASED_ATTRIBUTES[owner].split()) <= attributes_of(pkgutil.resolve_name(owner))


@pytest.mark.parametrize("function", RELEASED_KEYWORDS)
def test_released_keywords_remain(function):
    assert set(RELEASED_KEYWORDS[function].split()) <= keywords_of(pkgutil.resolve_name(function))


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_dotted_names_import(page):
    for name in (
        set(re.findall(r"(?<![\w./-])tightbox(?:\.[\w-]+)+", page.read_text())) - NOT_PYTHON
    ):
        # These import only beside their extras, where their own tests load them by name.
        extra = re.match(r"tightbox\.(harbor|mini_swe_agent)\b", name)
        assert find_spec(extra[0]) if extra else pkgutil.resolve_name(name)


@pytest.mark.parametrize("block", blocks_in("python"), ids=str)
def test_imports_resolve(block):
    for node in ast.walk(ast.parse(block.text)):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}:{alias.name}")


def test_the_api_pages_classes_and_calls_exist():
    exported = [getattr(tightbox, name) for name in tightbox.__all__]
    owners = [tightbox, *filter(inspect.isclass, exported)]
    spans = code_spans_of(API_PAGE)
    classes = {span for span in spans if re.fullmatch(r"[A-Z]+[a-z]\w+", span)}
    assert "ExecResult" in classes
    assert classes - set(dir(builtins)) <= set(tightbox.__all__)

    calls = [call.groups() for span in spans if (call := re.fullmatch(r"(\w+)\((.*)\)", span))]
    assert "exec" in dict(calls)
    for name, arguments in calls:
        if name not in CALLBACKS:
            shown = set(re.findall(r"(\w+)=", arguments))
            found = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
            assert any(shown <= keywords_of(each) for each in filter(callable, found)), name
