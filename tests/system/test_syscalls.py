import os
import signal
import subprocess

import pytest

from tightbox.system.syscalls import memfd_create, pidfd_open, pidfd_send_signal


def test_no_program_inherits_a_memory_file_or_a_process_handle():
    for fd in (memfd_create("test"), pidfd_open(os.getpid())):
        assert not os.get_inheritable(fd)
        os.close(fd)


def test_a_signal_reaches_its_process_and_never_a_successor():
    with subprocess.Popen(["sleep", "60"]) as child, open(pidfd_open(child.pid), "rb") as handle:
        pidfd_send_signal(handle.fileno(), signal.SIGTERM)
        assert child.wait() == -signal.SIGTERM
        with pytest.raises(ProcessLookupError):
            pidfd_send_signal(handle.fileno(), signal.SIGKILL)
