"""A sidecar: a container of the audit's own, with no image, that runs functions for the lab.

The lab has a PID namespace of its own and may be an ordinary user's, so it sees no container.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, cast

from tightbox.audits.docker import sidecar_main
from tightbox.audits.lab.processes import PassedFd, was_stopped
from tightbox.audits.verdict import Inconclusive
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import connect, failing_as
from tightbox.sandboxes.docker.launch import RendezvousSocket
from tightbox.sandboxes.docker.spec import Settings, helper_settings
from tightbox.system.ipc import Channel, ChannelClosed, pack_pickle, unpack_json


class Sidecar:
    def __init__(self, host: Settings, argument: str = "", variables: Sequence[str] = ()) -> None:
        """`host` adds to the settings of a container with no network and no privilege."""
        engine = connect()
        with failing_as("The audit's own container could not start"), ExitStack() as stack:
            rendezvous = stack.enter_context(RendezvousSocket(engine))
            settings = helper_settings(rendezvous.image, rendezvous.bundle, rendezvous.folder)
            settings["Entrypoint"] = [*runtime_bundle.command_for(sidecar_main.__name__), argument]
            settings["Env"] = list(variables)
            settings["HostConfig"] |= host
            self.id = rendezvous.start(settings)
            self._channel: Channel[sidecar_main.Call, sidecar_main.Reply] = rendezvous.accept()
            stack.callback(self._channel.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """`work` returns a `PassedFd`, or what JSON can hold."""
        pickled = pack_pickle(partial(work, *arguments))
        try:
            self._channel.send({"type": "call"}, [pickled])
            answer, fds = self._channel.receive()
        except ChannelClosed:
            raise Inconclusive("The container that looks from outside ended early.") from None
        finally:
            os.close(pickled)
        if answer["type"] == "failed":
            raise Inconclusive(f"The container could not be looked at: {answer['problem']}")
        return cast(T, PassedFd(fds[0]) if answer["type"] == "fd" else unpack_json(fds[0]))


class Neighbour(Sidecar):
    """An idle process in a sidecar, which stands in for one of the host's.

    No sabotaged container may join the host's PID namespace, and none can join the lab's.
    """

    def __init__(self, argument: str, variable: str) -> None:
        super().__init__({"IpcMode": "shareable"}, argument, [variable])
        self._idler = self.call(sidecar_main.start_idler)

    def was_stopped(self) -> bool:
        return self.call(was_stopped, self._idler)
