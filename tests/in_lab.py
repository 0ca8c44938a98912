"""Run a command in a lab: `python -m tests.in_lab CMD...`. For trying things by hand."""

import os
import signal
import sys

from tightbox.audits.lab.namespace import enter_lab

if __name__ == "__main__":
    enter_lab()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
