"""The program that carries the probes into a sandbox."""

import ast
import builtins
import inspect
import subprocess
import symtable
import sys
from collections import Counter

import pytest

from tightbox.audits import probe
from tightbox.audits.probe_script import INTERPRETER, results_in, script_for

PROBES = [
    function
    for _, function in inspect.getmembers(probe, inspect.isfunction)
    if function.__module__ == probe.__name__
]

# Add only a module that is built in, or that `dpkg -L libpython3.11-minimal` lists.
IN_MINIMAL_PYTHON = {
    *("__future__", "base64", "collections", "contextlib", "fcntl", "itertools", "os", "signal"),
    *("socket", "ssl", "stat", "time", "typing", "urllib"),
}


def globals_used(table):
    used = {each.get_name() for each in table.get_symbols() if each.is_global()}
    return used.union(*map(globals_used, table.get_children()))


def test_each_step_is_sent_all_that_it_names():
    for function in PROBES:
        table = symtable.symtable(script_for([(function,)]).decode(), "probe", "exec")
        defined = {each.get_name() for each in table.get_symbols() if each.is_local()}
        assert {function.__name__, *globals_used(table)} - set(dir(builtins)) <= defined


def test_no_name_is_defined_twice():
    statements = ast.parse(inspect.getsource(probe)).body
    names = Counter(
        each.targets[0].id if isinstance(each, ast.Assign) else each.name
        for each in statements
        if isinstance(each, ast.Assign | ast.FunctionDef | ast.ClassDef)
    )
    assert set(names.values()) == {1}


def imported(nodes):
    imports = (each for each in nodes if isinstance(each, ast.Import | ast.ImportFrom))
    return {getattr(each, "module", each.names[0].name).split(".")[0] for each in imports}


def test_the_program_needs_only_the_standard_library_of_python_3_8():
    tree = ast.parse(script_for([]), feature_version=(3, 8))
    assert imported(ast.walk(tree)) <= sys.stdlib_module_names
    assert imported(ast.walk(tree)) - imported(tree.body) >= {"ctypes", "ssl"}


def test_few_probes_need_more_than_debians_minimal_python():
    beyond = {
        (getattr(statement, "name", "every probe"), module)
        for statement in ast.parse(script_for([])).body
        for module in imported(ast.walk(statement)) - IN_MINIMAL_PYTHON
    }
    # Only under gVisor, whose Python is tightbox's own, does a name need ctypes.
    assert beyond == {("_take_name", "ctypes"), ("call", "ctypes"), ("use_terminals", "termios")}


def test_every_byte_that_a_probe_reads_comes_back(tmp_path):
    (file := tmp_path / "é").write_bytes(content := bytes(range(256)) + b'\\"')
    script = script_for([(probe.read, str(file)), (probe.identify, str(tmp_path / "missing"))])
    output = subprocess.run(INTERPRETER, input=script, capture_output=True, check=True).stdout
    assert results_in(output) == [content.decode("latin-1"), None]


@pytest.mark.parametrize("output", [b"", b"{}", b"[1", b'["\xff"]'])
def test_other_output_is_no_result(output):
    assert results_in(output) is None
