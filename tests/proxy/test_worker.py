"""What a worker imports is on the path of every cold start."""

import subprocess
import sys

SCRIPT = """import sys
from tightbox.proxy import worker
print(*sys.modules)
from tightbox.proxy import accept, ca, dns
print(*sys.modules)"""


def test_a_worker_imports_only_what_it_needs_when_it_needs_it():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    ready, loaded = (set(line.split()) for line in run.stdout.splitlines())
    for_traffic = {"dns", "cryptography", "mitmproxy", "h2"}
    assert for_traffic <= loaded
    assert not for_traffic & ready
