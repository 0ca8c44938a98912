"""The messages between the supervisor and the fork server, its children and each PID 1.

Requests come from the supervisor, and events go to it. These types are for mypy alone: whatever
comes from a sandbox is hostile, and its reader must check it.
"""

from typing import Any, Literal, NotRequired, TypedDict

from tightbox.system.ipc import Channel

# The fork server.


class Fork(TypedDict):
    """Comes with the new child's channel."""

    type: Literal["fork"]


class Watch(TypedDict):
    """Names a cgroup that the fork server sweeps if the supervisor dies."""

    type: Literal["watch"]
    path: str


class WatchStages(TypedDict):
    """The same for a folder of stages."""

    type: Literal["watch_stages"]
    path: str
    is_measured: bool


type ForkServerRequest = Fork | Watch | WatchStages

# A child of the fork server, which builds a sandbox or runs a file job.


class ChildRequest(TypedDict):
    """Comes with the pickled spec, job or folder, and then a descriptor for each of `handles`."""

    type: Literal["build", "file_job", "reclaim"]
    handles: list[str]


class Progress(TypedDict):
    """A step is done. It comes with the descriptors that the step made."""

    type: Literal["network", "ready", "working", "done"]


class Failed(TypedDict):
    type: Literal["failed"]
    step: str | None
    problem: str


type ChildEvent = Progress | Failed
type ChildChannel = Channel[ChildRequest, ChildEvent]

# A sandbox's PID 1. A `key` names one command.


class _Ticketed(TypedDict):
    ticket: NotRequired[int]
    """If given, PID 1 answers with `Done`, which has the ticket as its key."""


class CommandRequest(_Ticketed):
    """`start` comes with the pickled command."""

    type: Literal["start", "kill"]
    key: int


class SandboxRequest(_Ticketed):
    """`clear` ends every process but PID 1. `settle` waits for a folder that is being renamed.

    Only a container's PID 1 acts on `list_times`, and on `report_times`, which also kills.
    """

    type: Literal["clear", "check_limits", "settle", "list_times", "report_times"]


class Signal(_Ticketed):
    type: Literal["signal"]
    key: int
    signal: int


class Broadcast(_Ticketed):
    type: Literal["broadcast"]
    signal: int


class SetClock(_Ticketed):
    type: Literal["clock"]
    seconds: float | None
    """The time that is left, or None during a pause."""


class Resize(_Ticketed):
    """Only a container's PID 1 acts on it: a native sandbox's terminal is in the caller's hands."""

    type: Literal["resize"]
    key: int
    size: tuple[int, int]


class LimitFileSize(_Ticketed):
    """Only a container's PID 1 acts on it. It is how writes fail there once the disk is full."""

    type: Literal["limit_file_size"]
    size: int | None


type InitRequest = (
    CommandRequest | SandboxRequest | Signal | Broadcast | SetClock | Resize | LimitFileSize
)


class Usage(TypedDict):
    cpu_seconds: float
    peak_memory: int


class Started(TypedDict):
    """Comes with the command's three streams."""

    type: Literal["started"]
    key: int


class Refused(TypedDict):
    type: Literal["refused"]
    key: int
    problem: str | None


class Done(TypedDict):
    type: Literal["done"]
    key: int
    usage: Usage


class Exited(TypedDict):
    type: Literal["exited"]
    key: int
    code: int
    failure: tuple[str, int] | None
    """The step that failed and its errno, if the program never ran."""


class LimitHit(TypedDict):
    type: Literal["limit"]
    limit: str
    value: NotRequired[str]


class NamespaceRefused(TypedDict):
    type: Literal["namespace"]
    call: str
    program: str


class Expired(TypedDict):
    type: Literal["expired"]
    usage: Usage


class Lost(TypedDict):
    """The supervisor's own word for a PID 1 that died unasked."""

    type: Literal["lost"]


class ContainerReady(TypedDict):
    """The first event of a container's PID 1."""

    type: Literal["ready"]
    scaffold: dict[str, Any]
    mounts: list[str]
    cut: dict[str, Any] | None
    kernel: str


class FileTimes(TypedDict):
    """Some of the times at which a container's files were modified, in nanoseconds by path."""

    type: Literal["times"]
    times: dict[str, int]


type _Report = LimitHit | NamespaceRefused | Expired | ContainerReady | FileTimes
type InitEvent = Started | Refused | Done | Exited | _Report
type SandboxEvent = _Report | Lost
"""What a trial is told of its sandbox."""
