"""The program that is cut from the probes' modules for each step."""

import ast
import builtins
import inspect
import subprocess
import symtable
from collections import Counter

import pytest

from tightbox.audits import probe
from tightbox.audits.probe_script import INTERPRETER, results_in, script_for

MODULES = (probe,)
PROBES = [
    function
    for module in MODULES
    for _, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
]


def globals_used(table):
    used = {each.get_name() for each in table.get_symbols() if each.is_global()}
    return used.union(*map(globals_used, table.get_children()))


def test_each_step_is_sent_all_that_it_names():
    for function in PROBES:
        table = symtable.symtable(script_for([(function,)]).decode(), "probe", "exec")
        defined = {each.get_name() for each in table.get_symbols() if each.is_local()}
        assert {function.__name__, *globals_used(table)} - set(dir(builtins)) <= defined


def test_no_two_modules_define_one_name():
    statements = (each for module in MODULES for each in ast.parse(inspect.getsource(module)).body)
    names = Counter(
        each.targets[0].id if isinstance(each, ast.Assign) else each.name
        for each in statements
        if isinstance(each, ast.Assign | ast.FunctionDef | ast.ClassDef)
    )
    assert set(names.values()) == {1}


def test_a_request_loads_no_slow_module():
    tree = ast.parse(script_for([(probe.request, "https://a.test/")]))
    imports = (each.names[0].name for each in ast.walk(tree) if isinstance(each, ast.Import))
    assert set(imports) == {"_socket", "_ssl", "os"}


def test_every_byte_that_a_probe_reads_comes_back(tmp_path):
    (file := tmp_path / "é").write_bytes(content := bytes(range(256)) + b'\\"')
    script = script_for([(probe.read, str(file)), (probe.identify, str(tmp_path / "missing"))])
    output = subprocess.run(INTERPRETER, input=script, capture_output=True, check=True).stdout
    assert results_in(output) == [content.decode("latin-1"), None]


@pytest.mark.parametrize("output", [b"", b"{}", b"[1", b'["\xff"]'])
def test_other_output_is_no_result(output):
    assert results_in(output) is None
