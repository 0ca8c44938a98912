"""What starting costs: every run pays for the imports, and every fork for the fork server's."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

RUN = """
import atexit, sys
atexit.register(lambda: print(*sys.modules))
from tightbox.cli.main import main
main()
"""
# Signals 32 and 33, which no program may set, and posix_spawn leaves ignored.
LIBCS_OWN = 0b11 << 31


def test_a_run_loads_no_other_subcommand_and_no_heavy_library(tmp_path):
    (task := tmp_path / "task.yaml").write_text("version: 1")
    command = [sys.executable, "-c", RUN, "run", task, "--", "true"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "tightbox.sandboxes.trial.agent" in imported
    heavy = {"docker", "jinja2", "mitmproxy", "pydantic", "pyroute2", "pyseccomp", "rich"}
    absent = {*heavy, "tightbox.audits", "tightbox.cli.audit"}
    assert all(map(find_spec, absent))
    assert not imported & absent


@pytest.mark.parametrize(
    ("option", "absent"),
    [
        ("--version", {"tightbox.cli.run", "tightbox.netpolicy"}),
        # It loads every subcommand. Importing pyseccomp fails on a host that lacks its library.
        ("--help", {"inspect_ai", "mitmproxy", "pyseccomp", "ray"}),
    ],
)
def test_an_option_of_the_command_itself_does_without(option, absent):
    assert all(map(find_spec, absent))
    output = subprocess.check_output([sys.executable, "-c", RUN, option], text=True)
    imported = set(output.splitlines()[-1].split())
    assert "tightbox.cli.main" in imported
    assert not imported & absent


@pytest.mark.parametrize("module", ["asyncio", "tightbox.netpolicy.policy"])
def test_the_fork_server_does_without(module):
    assert find_spec(module)
    code = "import sys, tightbox.sandboxes.forkserver; print(*sys.modules)"
    assert module not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_a_command_ignores_no_signal_that_tightbox_or_its_caller_does(tmp_path):
    (task := tmp_path / "task.yaml").write_text("version: 1")
    ignoring = ["sh", "-c", 'trap "" HUP USR1 40; exec "$@"', "sh"]
    show = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    run = [sys.executable, "-m", "tightbox", "run", task, "--"]

    def masks(*command):
        return [
            int(each, 16) & ~LIBCS_OWN for each in subprocess.check_output(command).split()[1::2]
        ]

    assert any(masks(*ignoring, *show))
    assert masks(*ignoring, *run, *show) == [0, 0]


def test_the_provider_without_its_extra_says_how_to_get_it():
    code = "import sys; sys.modules['inspect_ai'] = None; import tightbox.inspect"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "pip install '.[inspect]'" in done.stderr
