"""A confined parser can import nothing, and the broker's imports are on every cold start's path."""

import ast
import json
import subprocess
import sys
from pathlib import Path

SCRIPT = """import json, sys
def loaded():
    return {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
import tightbox.proxy.broker.main
print(json.dumps(loaded()))
from tightbox.proxy import parser_server
parser_server.preload()
print(json.dumps(loaded()))"""
# By functions that only load a task, or that run in a handler's process.
NOT_IN_A_PARSER = {"tightbox.netpolicy.mocks.templates", "yaml"}


def late_imports(file):
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    for function in (n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, functions)):
        for node in ast.walk(function):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_the_broker_loads_no_parser_and_the_parser_server_loads_all_of_one():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    broker, parser = map(json.loads, run.stdout.splitlines())
    for_traffic = {"brotli", "cryptography", "dns", "h2", "hyperscan", "mitmproxy", "OpenSSL"}
    assert for_traffic <= parser.keys()
    assert not for_traffic & broker.keys()
    ours = [Path(file) for name, file in parser.items() if name.startswith("tightbox.")]
    late = {name for file in ours for name in late_imports(file)}
    assert {"hyperscan", "numpy"} <= late - broker.keys()
    assert late - parser.keys() <= NOT_IN_A_PARSER
