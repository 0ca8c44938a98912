"""Stands in for `python -c CODE` as the interpreter of a parallel test run, inside a new lab."""

import os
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


if __name__ == "__main__":
    enter_test_lab()
    exec(sys.argv[-1], {"__name__": "__main__"})
