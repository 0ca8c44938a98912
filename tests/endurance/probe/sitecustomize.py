"""On SIGUSR1, a caller, a broker or a parser says how many blocks Python holds after a collection.

Resident memory hides a small leak for thousands of trials. This count does not.
"""

import gc
import os
import signal
import sys


def _count(*_):
    gc.collect()
    # It holds names, and fills only slowly.
    sys._clear_type_cache()
    os.write(2, b"blocks %d\n" % sys.getallocatedblocks())


# A handler of the fork server's would end up in every sandbox.
if sys.orig_argv[-1].endswith(("proxy.parser_server", "endurance.serving")):  # Also the broker.
    signal.signal(signal.SIGUSR1, _count)
    # A parser would give up its standard error.
    _dup2 = os.dup2
    os.dup2 = lambda fd, to: to if to == 2 else _dup2(fd, to)
