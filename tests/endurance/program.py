"""A caller in a process of its own, so that it can be killed, and all that it owns counted."""

import itertools
import json
import os
import queue
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.endurance import census, workload
from tests.lab.callers import PROJECT, eventually
from tests.lab.parsers import is_parser
from tests.lab.trials import task_text
from tightbox.evidence.keys import PUBLIC_KEY_NAME, load_public_key
from tightbox.evidence.verify import verify_trial
from tightbox.system.syscalls import pidfd_open, pidfd_send_signal

CALLER, FORK_SERVER = "endurance.serving", "sandboxes.forkserver"
BROKER, PARSER_SERVER, PARSER = "proxy.broker.main", "proxy.parser_server", "parser"
_ROLES = (CALLER, FORK_SERVER, BROKER, PARSER_SERVER)
# A program opens these once, after its first few trials. A second would be a leak.
CACHE_WATCH = Counter([(CALLER, "anon_inode:inotify"), (CALLER, "/watches")])
PATIENCE = 90

_marks = itertools.count(1_000_003)
_NOT_COUNTED = re.compile(
    r"""
    .*/state/evidence
    | .*/running/\w+/[^/]+\.json  # A card stays for a minute, and a later trial removes it.
    | .*/tightbox/watches
    | .*/cache/\w+/tightbox(/[^/]+){4}  # Deep in a cache's entry, which has thousands of folders.
    """,
    re.VERBOSE,
)


class Program:
    """It can be started again after a kill. Its trials are numbered through all its lives."""

    def __init__(self, caller):
        self.caller = caller
        self.state = caller.mkdir("state")
        self.mark = next(_marks)
        self.numbers = itertools.count()
        self.reports = {}
        self.homes = set()
        self.complaints = []
        self.process = None
        self._temporary = caller.mkdir("tmp")
        self.tasks = {
            "plain": self.task("plain", *workload.task_parts()),
            "graded": self.task("graded", *workload.task_parts(), workload.GRADER),
        }

    def task(self, name, *parts):
        return str(self.caller.write(f"{name}.yaml", task_text(*parts)))

    def start(self):
        path = os.pathsep.join(map(str, (Path(__file__).with_name("probe"), PROJECT)))
        own = {"XDG_STATE_HOME": self.state, "TMPDIR": self._temporary, "PYTHONPATH": path}
        # With more, how many there are would depend on how the trials overlap.
        own["TIGHTBOX_PARSERS"] = "1"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            [sys.executable, "-m", f"tests.{CALLER}"],
            preexec_fn=lambda: census.mark_this_process(self.mark),
            **self.caller.options(env=self.caller.env | own, text=True, **pipes),
        )
        self._news, self._blocks = queue.Queue(), queue.Queue()
        self._readers = [
            threading.Thread(target=read, daemon=True) for read in (self._read_out, self._read_err)
        ]
        for reader in self._readers:
            reader.start()

    def stop(self):
        """Let it exit, or see that it has. Returns the processes that outlived it."""
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        eventually(lambda: not self.processes())
        for pid in (left := self.processes()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for reader in self._readers:
            reader.join(15)
        return left

    def plan(self, number=None, **changes):
        number = next(self.numbers) if number is None else number
        return {
            "number": number,
            "task": self.tasks["graded" if workload.is_graded(number) else "plain"],
            "out": str(self.folder_of(number)),
            "script": workload.script(number),
            "revert": workload.is_reverted(number),
            **changes,
        }

    def order(self, **order):
        self.process.stdin.write(json.dumps(order) + "\n")
        self.process.stdin.flush()

    def wait_for(self, event):
        while (news := self._news.get(timeout=PATIENCE)) != event:
            assert news in ("ended", "running"), f"{news} came first\n{''.join(self.complaints)}"

    def run(self, plans, at_once=1, together=False):
        self.order(plans=plans, at_once=at_once, together=together)
        self.wait_for("done")
        return [self.reports[plan["number"]] for plan in plans]

    def begin_round(self, chance, *, pause=False):
        """Returns at a random moment among several trials, with the number of an endless one."""
        endless = self.plan(announce=True, pause=pause)
        endless["script"] = workload.endless_script(endless["number"])
        self.order(plans=[endless, *(self.plan() for _ in range(4))], at_once=3)
        self.wait_for("running")
        time.sleep(chance.uniform(0, 0.3))
        return endless["number"]

    def wait_for_end_of(self, number):
        assert eventually(lambda: number in self.reports, PATIENCE), "".join(self.complaints)

    def folder_of(self, number):
        return self.state / "evidence" / str(number)

    def verifies(self, number):
        key = load_public_key(self.caller.home / ".local/share/tightbox/keys" / PUBLIC_KEY_NAME)
        return verify_trial(self.folder_of(number), key).intact

    def check_evidence(self, network):
        """What verifies is whole, and nothing got out."""
        for number in range(next(self.numbers)):
            if self.verifies(number):
                workload.check_whole(number, self.folder_of(number), self.reports.get(number))
        self.check_containment(network)

    def check_containment(self, network):
        """Nothing got out. Then a trial that may reach the witness shows that it works."""
        assert network.allowed_saw
        workload.check_nothing_got_out(network, self.folder_of)
        task = self.task("control", *workload.task_parts("control.evil.test"))
        self.run([self.plan(task=task, script="#!/bin/sh\ncurl -s http://control.evil.test/")])
        assert len(network.forbidden_saw) == 1

    def age_cards(self):
        """As if the minute had passed for which the registry keeps a trial."""
        for path in self.state.glob("tightbox/running/*/*"):
            os.utime(path, (0, 0))

    def processes(self):
        return census.marked_processes(self.mark)

    def roles(self):
        """The ids of the caller, its two children and the broker's two."""
        roles = {}
        for pid, (parent, command) in sorted(self.processes().items()):
            module = re.search(r" -m \w+\.(\S+)", command)
            if is_parser(pid):
                roles[PARSER] = pid
            elif module and module[1] in _ROLES:
                is_copy = module[1] == FORK_SERVER and parent != self.process.pid
                roles |= {} if is_copy else {module[1]: roles.get(module[1], pid)}
        return roles

    def kill(self, pid):
        """Returns once it is dead."""
        with open(pidfd_open(pid), "rb") as victim:
            self.homes |= census.cgroup_homes(self.process.pid)
            pidfd_send_signal(victim.fileno(), signal.SIGKILL)
            waiting = select.poll()
            waiting.register(victim)
            assert waiting.poll(PATIENCE * 1000)

    def census(self):
        processes, roles = self.processes(), self.roles()
        named = {pid: role for role, pid in roles.items()}
        homes = census.cgroup_homes(self.process.pid)
        self.homes |= homes
        folders = (self.caller.folder, self.caller.home, self.caller.env["XDG_CACHE_HOME"])
        return census.Census(
            processes=Counter(named.get(pid, name) for pid, (_, name) in processes.items()),
            threads=Counter({role: census.status(pid, "Threads") for role, pid in roles.items()}),
            fds=Counter(
                (role, re.sub(r"\[\d+]|tightbox-\w{16}|.*(?=/watches$)", "", target))
                for role, pid in roles.items()
                for target in census.fds(pid)
            )
            - CACHE_WATCH,
            mounts=census.mounts({os.getpid(), *processes} - {roles.get(PARSER)}),
            cgroups=census.cgroups_in(self.homes) - Counter(homes),
            disk=census.files(folders, _NOT_COUNTED.fullmatch),
        )

    def settled_census(self):
        """Threads and children end a moment after their trial."""
        assert eventually(lambda: len(self.processes()) == 5), self.processes()
        earlier = None
        while (now := self.census()) != earlier:
            earlier = now
            time.sleep(0.1)
        return now

    def excess_over(self, earlier, seconds=15):
        """What it still holds beyond an earlier census, once it has had time to let go."""
        eventually(lambda: not self.census().excess_over(earlier), seconds)
        return self.census().excess_over(earlier)

    def memory(self):
        roles, blocks = self.roles(), Counter()
        for role in (CALLER, BROKER, PARSER):
            os.kill(roles[role], signal.SIGUSR1)
            blocks[role] = self._blocks.get(timeout=PATIENCE)
        resident = {role: 1024 * census.status(pid, "RssAnon") for role, pid in roles.items()}
        return census.Memory(Counter(resident), blocks)

    def _read_out(self):
        with self.process.stdout as lines:
            for line in lines:
                if line.endswith("\n"):
                    report = json.loads(line)
                    if report["event"] == "ended":
                        self.reports[report["number"]] = report
                    self._news.put(report["event"])
        self._news.put("its exit")

    def _read_err(self):
        with self.process.stderr as lines:
            for line in lines:
                if line.startswith("blocks "):
                    self._blocks.put(int(line.split()[1]))
                else:
                    self.complaints.append(line)
