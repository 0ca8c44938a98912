"""A Python session's loop. It is given as text to the sandbox's own python3, 3.8 or newer."""

from __future__ import annotations

import ast
import json
import linecache
import os
import sys
import traceback
import types
from contextlib import suppress
from typing import Any


def run(code: str, name: str, variables: dict[str, Any]) -> int:
    """As at the prompt, the value of a last expression is shown."""
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    try:
        tree = ast.parse(code, name)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, name, "exec", dont_inherit=True), variables)
        if last:
            exec(compile(ast.Interactive([last]), name, "single", dont_inherit=True), variables)
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) % 256
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        traceback.print_exception(type(error), error, frames.tb_next if frames else None)
        return 1
    return 0


def serve() -> None:
    calls, stdout, stderr = os.fdopen(os.dup(0), "rb"), os.dup(1), os.dup(2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    own_process = os.getpid()
    # A module of its own, so that what a call defines can be pickled, and cannot replace `run`.
    sys.modules["_session"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    for number, line in enumerate(calls, 1):
        code, mark = json.loads(line)
        status = run(code, f"<call {number}>", vars(main))
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if os.getpid() != own_process:
            os._exit(status)
        for output in (stdout, stderr):
            os.write(output, f"{mark} {status:03}\n".encode())


if __name__ == "__main__":
    serve()
