"""How far a parser's memory rises."""

import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.lab.parsers import sole_parser


@contextmanager
def growth_of(trials):
    """Runs trials on a new parser. Gives its peak over what it holds once it has loaded."""
    growth = SimpleNamespace(bytes=None)
    with sole_parser(trials) as parser:
        status = Path(f"/proc/{parser}/status")

        def measure(name):
            return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", status.read_text())[1])

        before = measure("VmRSS")
        yield growth
        growth.bytes = measure("VmHWM") - before
        print(f"the parser grew by {growth.bytes / 2**20:.1f} MiB")
