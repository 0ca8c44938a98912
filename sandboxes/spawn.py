"""Starting tightbox's own child processes, by module name and with nothing of the caller's.

Where AppArmor restricts user namespaces, the modules that make them start through a launcher: a
root-owned script with a profile of its own. A profile for the interpreter would lift the
restriction for every Python program.
"""

import hashlib
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tightbox.system.ipc import Channel, ChannelClosed
from tightbox.system.stall import TICK_SECONDS, StallTimer

FORK_SERVER = "tightbox.sandboxes.forkserver"
AUDITOR = "tightbox.audits.auditor"
BROKER = "tightbox.proxy.broker.main"
PARSER_SERVER = "tightbox.proxy.parser_server"

LAUNCHER_FOLDER = Path("/usr/local/libexec/tightbox")
_PROFILE = "/etc/apparmor.d/tightbox"
_NEED_NAMESPACES = (FORK_SERVER, AUDITOR, PARSER_SERVER)
_LOADER = re.compile(rb" (/\S*/ld[-0-9][^/\s]*\.so[.0-9]*)\n")
# What an interpreter can need in order to find itself and this package.
_INTERPRETER_VARIABLES = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH")


class Child[Sent: Mapping[str, object], Received: Mapping[str, object]]:
    """A process of ours, with a channel on its standard input."""

    def __init__(self, module: str, *arguments: str) -> None:
        self.channel, theirs = Channel[Sent, Received].pair()
        try:
            # In a session of its own, so that the terminal's Ctrl-C is ours to pass on.
            self.process = subprocess.Popen(
                [*command_for(module), *arguments],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=child_environment(),
                cwd="/",
                start_new_session=True,
            )
        finally:
            os.close(theirs)

    def stop(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()


class WatchedChild[Sent: Mapping[str, object], Beat: Mapping[str, object]](Child[Sent, Beat]):
    """One that sends only beats. It is killed if they stop."""

    def __init__(self, module: str, *arguments: str) -> None:
        super().__init__(module, *arguments)
        self.has_stalled = False
        self._is_stopping = threading.Event()
        # Not on an event loop: a supervisor may serve several, one after another or at once.
        self._watcher = threading.Thread(target=self._watch, name="tightbox-watch", daemon=True)
        self._watcher.start()

    def stop(self) -> None:
        self._is_stopping.set()
        self._watcher.join()
        super().stop()

    def _watch(self) -> None:
        timer = StallTimer(self.process.pid)
        with suppress(ChannelClosed):
            while not (self.has_stalled or self._is_stopping.wait(TICK_SECONDS)):
                with suppress(BlockingIOError):
                    while self.channel.receive(socket.MSG_DONTWAIT):
                        timer.beat()
                self.has_stalled = timer.tick()
            self.process.kill()


def command_for(module: str) -> list[str]:
    """The argument list that runs one of our modules."""
    if os.access(launcher := launcher_path(), os.X_OK) and module in launcher.read_text():
        return [str(launcher), module]
    return [*(_interpreter() if module == FORK_SERVER else [sys.executable]), "-P", "-m", module]


def _interpreter() -> list[str]:
    """An interpreter that the caller owns is started through the system's loader.

    A command in a sandbox begins as a fork of it, and could name it as `/proc/self/exe`. The
    workload would then hold a file of the host that it has the right to change.
    """
    own = os.stat("/proc/self/exe")
    if own.st_uid == os.geteuid() and os.path.samestat(own, os.stat(sys.executable)):
        with open("/proc/self/maps", "rb") as maps:
            if loader := _LOADER.search(maps.read()):
                return [os.fsdecode(loader[1]), sys.executable]
    return [sys.executable]


def child_environment() -> dict[str, str]:
    """Children start in `/`, so relative entries are made absolute."""
    return {
        name: os.pathsep.join(map(os.path.abspath, value.split(os.pathsep)))
        for name in _INTERPRETER_VARIABLES
        if (value := os.environ.get(name))
    }


def launcher_path() -> Path:
    """One launcher for each installation, since it names the interpreter."""
    return (
        LAUNCHER_FOLDER / f"launch-{hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:12]}"
    )


def apparmor_setup_script() -> str:
    """The one-time step, for root to run."""
    launcher = launcher_path()
    return f"""\
set -e
install -d -m 755 {LAUNCHER_FOLDER}
cat > {launcher} <<'END'
#!/bin/sh
case "$1" in
    {"|".join(_NEED_NAMESPACES)}) exec {shlex.join(_interpreter())} -I -m "$1" ;;
esac
exit 125
END
chown 0:{os.getegid()} {launcher}
chmod 750 {launcher}
cat > {_PROFILE} <<'END'
abi <abi/4.0>,
include <tunables/global>

profile tightbox {LAUNCHER_FOLDER}/launch-* flags=(unconfined) {{
    userns,
}}
END
apparmor_parser --replace {_PROFILE}
"""
