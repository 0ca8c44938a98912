"""A real parser, as the kernel describes it, and what the supervisor reads back from one."""

import json
import os
from contextlib import closing

import pytest

from tests.lab.callers import Caller, child_named, eventually
from tests.lab.parsers import parsers_of
from tightbox.audits.lab.processes import SandboxProcess
from tightbox.proxy.mocks.record import RecordingWriter
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.spawn import BROKER
from tightbox.sandboxes.trial.agent import MockFiles

MOCKED = "mocks: [{host: a.test}]"


def test_a_parser_holds_nothing_of_the_hosts(caller):
    with caller.start(MOCKED, "sh", "-c", "curl -sf https://a.test; echo ready; read line") as run:
        assert run.stdout.readline() == "ready\n"
        (pid,) = eventually(lambda: parsers_of(child_named(run.pid, BROKER)))
        parser, own = SandboxProcess(pid), SandboxProcess(os.getpid()).status()
        status = parser.status()
        assert "0" not in (status["Uid"] + " " + status["Gid"] + " " + status["Groups"]).split()
        assert {int(status[f"Cap{each}"], 16) for each in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {
            0
        }
        for thread in (parser.folder / "task").iterdir():
            status = SandboxProcess(int(thread.name)).status()
            assert status["NoNewPrivs"] == "1"
            assert int(status["Seccomp_filters"]) == int(own["Seccomp_filters"]) + 2
        for name in ("mnt", "net", "ipc", "uts"):
            assert os.readlink(parser.folder / "ns" / name) != os.readlink(f"/proc/self/ns/{name}")
        assert list(parser.path("/").iterdir()) == []
        assert not parser.is_on_writable_mount("/")
        assert [each for each in parser.fds() if each[0] == "/" and "/memfd:" not in each] in (
            [],
            ["/dev/null"],
        )
        run.communicate("\n", timeout=60)
    assert "filter-only" not in (run.out / "events.jsonl").read_text()


# The limit is that of a user namespace of the test's own.
WITH_NO_NAMESPACES = """
import asyncio, json, os, sys
from pathlib import Path
from tightbox.audits import parser_probe
from tightbox.evidence.folders import create_trial_folder
from tightbox.evidence.log import START, read_events
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.proxy.config import ProxyConfig, Route
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.proxy_client import ProxyClient
from tightbox.sandboxes.userns import IdRange, enter_as_sole_user

user, group = os.geteuid(), os.getegid()
enter_as_sole_user([IdRange(user, user, 1)], [IdRange(group, group, 1)])
for kind in ("user", "mnt"):
    Path(f"/proc/sys/user/max_{kind}_namespaces").write_text("0")

async def main(supervisor, folder=Path("trial")):
    parts = "trial", START, Policy(), (), {}, b"", Route()
    steps = (parser_probe.unfiltered_calls,), (parser_probe.read, sys.argv[0])
    broker = ProxyConfig(*parts).for_broker()
    config = parser_probe.ProbingConfig(*parts, steps=steps, broker=broker)
    log = create_trial_folder(folder)
    client = ProxyClient(supervisor, config, log, [], Scanner(()), print, sys.exit, print, print)
    await client.attach()
    while len(events := list(read_events(folder))) < 3:
        await asyncio.sleep(0.01)
    shared = os.listdir(f"/proc/{client.parser_pid}/root") == os.listdir("/")
    await client.finish()
    print(json.dumps([shared, *(each.get("state") or each["detail"] for each in events)]))

with Supervisor() as supervisor:
    asyncio.run(asyncio.wait_for(main(supervisor), 60))
"""


def test_with_no_namespaces_the_filter_holds_and_the_log_says_so(scratch):
    said = Caller("ordinary", scratch).python(WITH_NO_NAMESPACES)
    assert json.loads(said) == [True, "filter-only", "[]", "null"]


@pytest.mark.heavy
def test_the_audits_checks_of_a_parser_hold_for_an_ordinary_user(scratch):
    person = Caller("ordinary", scratch)
    person.task("")
    said = person.python("""
        import asyncio, pathlib
        from tightbox.audits.lab.namespace import enter_lab
        enter_lab()
        from tightbox.audits.check import run_check
        from tightbox.audits.checks import CHECKS
        from tightbox.audits.lab.resources import open_lab_resources
        from tightbox.netpolicy.taskfile.load import load_task

        task = load_task(pathlib.Path("task.yaml"))
        with open_lab_resources(pathlib.Path("lab").absolute()) as lab:
            for check in CHECKS:
                if ".parser-" in check.id or check.id == "observation.proxy-signal":
                    result = asyncio.run(run_check(check, task, lab))
                    print(result.verdict, result.detail, flush=True)
    """)
    assert [line.split()[0] for line in said.splitlines()] == ["held"] * 5, said


SOUND = {"collections": {}, "handlers": {}, "unrecorded": 0}
KEPT = {"is_kept": True, "status": 200, "url": "http://a.test/"}


@pytest.mark.parametrize(
    ("state", "facts", "size"),
    [
        ("[]", KEPT, None),
        ("{}", KEPT, None),
        ("[" * 100_000, KEPT, None),
        (json.dumps(SOUND | {"unrecorded": {"score": 1}}), KEPT, None),
        (json.dumps(SOUND), KEPT | {"status": "200"}, None),
        (json.dumps(SOUND), KEPT | {"url": 7}, None),
        (json.dumps(SOUND), KEPT | {"began": 1e300}, None),
        (json.dumps(SOUND), KEPT, 2**31),
    ],
    ids=range(8),
)
def test_damaged_files_from_a_parser_are_a_plain_failure(trials, tmp_path, state, facts, size):
    def write(state, facts, size):
        with closing(MockFiles(trials.load(MOCKED), tmp_path / "out.har")) as files:
            os.write(files.fds[0], state.encode())
            RecordingWriter(files.fds[1]).write(1, 0, json.dumps(facts).encode())
            if size:
                os.ftruncate(files.fds[1], size)
            return files.write(tmp_path, (), ())

    assert write(json.dumps(SOUND), KEPT, None)["recording"]["entries"] == 1
    with pytest.raises(SandboxError, match="damaged"):
        write(state, facts, size)
