"""Stands in for `python -c CODE` as the interpreter of a parallel test run, inside a new lab."""

import os
import signal
import sys

from tests.lab.callers import open_interpreter_to_other_users
from tests.lab.network import MORE_ADDRESSES
from tightbox.audits.lab.namespace import enter_lab
from tightbox.sandboxes.cgroups.root import delegate


def enter_test_lab():
    # From inside the lab, systemd could no longer be asked for cgroups.
    delegate(os.getpid())
    enter_lab(MORE_ADDRESSES)
    open_interpreter_to_other_users()
    _let_children_hear_signals()


def _let_children_hear_signals():
    """`&` and `nohup` ignore signals that tests send, and programs would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            # Unlike SIG_IGN, a handler does not outlive exec.
            signal.signal(number, lambda *_: None)


if __name__ == "__main__":
    enter_test_lab()
    exec(sys.argv[-1], {"__name__": "__main__"})
