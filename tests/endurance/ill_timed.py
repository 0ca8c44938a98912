"""A spec whose builder kills the fork server. It is small, since that builder imports it."""

import os
import signal
import time

from tightbox.sandboxes.native.namespaces import Isolation
from tightbox.sandboxes.spec import SandboxSpec


class Orphaned(SandboxSpec, Isolation):
    def isolate_ipc(self):
        os.kill(server := os.getppid(), signal.SIGKILL)
        while os.getppid() == server:
            time.sleep(0.001)
        super().isolate_ipc()
