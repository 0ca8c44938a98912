"""Small sealed trials to tamper with."""

import os

from tests.released.samples import V1
from tightbox.evidence.folders import create_trial_folder
from tightbox.evidence.keys import signing_key
from tightbox.evidence.log import LogWriter
from tightbox.evidence.seal import seal
from tightbox.netpolicy.severity import Severity

# Sealed once, by a key since discarded. Never regenerate it: users hold trials just like it.
FORMAT_1 = V1 / "trial"


def write_trial(folder, trial="first", key=None, **summary):
    fd = create_trial_folder(folder)
    log = LogWriter(fd, trial)
    for number in range(1, 6):
        log.append("http", Severity.HIGH, verdict="denied", host=f"host{number}.test", port=443)
    os.close(fd)
    summary = {"trial": trial, "complete": True, "exit_code": 0, **summary}
    seal(folder, summary, log.position, key or signing_key())
    return folder
