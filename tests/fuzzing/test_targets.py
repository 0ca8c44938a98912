import os
import re
import subprocess
import sys

import pytest

from tests.lab.callers import PROJECT
from tests.lab.sizes import sized

QUICK_RUNS = {
    "task": 300,
    "names": 2000,
    "paths": 500,
    "scanner": 200,
    "http1": 2000,
    "http2": 300,
    "packets": 2000,
    "websocket": 300,
    "dns": 500,
    "log": 400,
    "certificate": 800,
}


@pytest.mark.parametrize("target", QUICK_RUNS)
def test_no_input_breaks_a_property(target, tmp_path):
    # Compared values include times and scratch paths, which would make the quick inputs vary.
    quick = ["-seed=1", f"-runs={QUICK_RUNS[target]}", "-use_cmp=0"]
    run = subprocess.run(
        [sys.executable, "-m", "tests.fuzzing", target, *sized(quick, ["-max_total_time=40"])],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(PROJECT), "PYTHONHASHSEED": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert run.returncode == 0, f"{run.stdout[-6000:]}\n{found}"
    assert int(re.search(r"Done (\d+) runs", run.stdout)[1]) >= sized(QUICK_RUNS[target], 1)


def test_an_input_that_breaks_a_property_is_saved(tmp_path):
    script = """if True:
        from tests.fuzzing.__main__ import main
        from tests.fuzzing.targets import names
        names.seeds, names.check = lambda: [b"1", b"not a number"], lambda data: int(data or 0)
        raise SystemExit(main("names", "-runs=3"))
    """
    environment = os.environ | {"PYTHONPATH": str(PROJECT)}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    saved = [path.read_bytes() for path in tmp_path.glob("names-crash-*")]
    assert (run.returncode, saved) == (1, [b"not a number"])
