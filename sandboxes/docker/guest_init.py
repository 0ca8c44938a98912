"""A container's PID 1, which places the trial's files and then serves as a native one does."""

import json
import os
import pickle
import shutil
import signal
import sys
import termios
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import BinaryIO

from tightbox.sandboxes.account import Account
from tightbox.sandboxes.cgroups.fs import Gauges
from tightbox.sandboxes.docker import file_times
from tightbox.sandboxes.docker.disk_limit import limit_file_size
from tightbox.sandboxes.docker.mux import MESSAGE, PICKLE, Frames, Mux
from tightbox.sandboxes.docker.owners import CAP_CHOWN, OWNER_CALLS, change_owner, mount_of
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init import monitor
from tightbox.sandboxes.init.command import KEPT_CAPABILITIES, Command, Launcher
from tightbox.sandboxes.init.files import (
    clear,
    make_home,
    make_reachable,
    replace_own_stores,
    write_own_file,
)
from tightbox.sandboxes.init.main import Init
from tightbox.sandboxes.init.rebuild import rebuild_beneath
from tightbox.sandboxes.layers.layer import (
    FILE,
    FOLDER,
    GONE,
    LINK,
    PIPE,
    Item,
    Layer,
    digest_of,
    item_of,
    with_parents,
    write_file,
)
from tightbox.sandboxes.layers.overlay import copy_tree, is_small
from tightbox.sandboxes.messages import ContainerReady, InitEvent, InitRequest
from tightbox.sandboxes.native.grader_links import REPORT, GraderSpec, LinkSanitiser
from tightbox.sandboxes.native.namespaces import drop_capabilities
from tightbox.sandboxes.native.seccomp import load_filters
from tightbox.sandboxes.spec import MIB, File, SandboxSpec
from tightbox.system import syscalls
from tightbox.system.ipc import ChannelClosed
from tightbox.system.paths import is_within, resolution_steps
from tightbox.system.syscalls import memfd_create

LENGTH_BYTES = 8

ENGINE_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
"""The engine mounts these, so they can only be written in place."""

_CHUNK = 1024 * 1024
_V9FS_MAGIC = 0x01021997
_MAX_REBUILT_FILES, _MAX_REBUILT_BYTES = 2000, 128 * MIB

_SECONDS_TO_FLUSH = 5
# The engine shows a container its own cgroup, read-only: version 2's names, then version 1's.
_GAUGES = {
    "peak": ("memory.peak", "memory/memory.max_usage_in_bytes"),
    "oom": ("memory.events", "memory/memory.oom_control"),
    "forks": ("pids.events", "pids/pids.events"),
    "tasks": ("pids.current", "pids/pids.current"),
    "cpu": ("cpu.stat", "cpu/cpu.stat"),
}


@dataclass(frozen=True, slots=True)
class ContainerLauncher(Launcher):
    may_chown: bool = field(default=True, kw_only=True)

    def _switch_user(self, command: Command) -> Account:
        account = Launcher._switch_user(self, command)
        if not (self.may_chown or account.id):
            syscalls.capset(set(KEPT_CAPABILITIES) - {CAP_CHOWN})
        return account

    def _apply_limits(self, command: Command, key: int) -> None:
        Launcher._apply_limits(self, command, key)
        # PID 1 shares the cgroup, and must be the last that the kernel kills for memory.
        with suppress(OSError):
            syscalls.write_proc("self/oom_score_adj", "1000")
        # After that, which gVisor would count as a write to a file.
        if _MuxChannel.max_file_size is not None:
            limit_file_size([0], _MuxChannel.max_file_size)
        self._drop_capabilities()

    def _drop_capabilities(self) -> None:
        syscalls.capset(KEPT_CAPABILITIES)


@dataclass(frozen=True)
class GuestConfig:
    """What a container's PID 1 is sent first. The content of the layer's files follows."""

    spec: SandboxSpec
    mounts: tuple[str, ...]
    """Nothing is placed in these: it would land on the host."""
    filters: tuple[bytes, ...]
    layer: Layer = field(default_factory=dict)
    """A snapshot, or the files that are to be graded."""
    times: Mapping[str, int] = field(default_factory=dict, repr=False)
    """For a grader: what the agent's PID 1 reported."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """For a grader: empty volumes, and the folder that each is to be a copy of."""
    reports_times: bool = False
    """If so, it sends the times of the workspace's changed files before it ends."""
    guarded: tuple[str, ...] = ()
    """An ordinary caller's writable mounts. If there are any, only PID 1 may change owners."""
    requests: Frames = field(default_factory=Frames, repr=False)
    reports: Frames = field(default_factory=Frames, repr=False)

    def launcher(self, gauges: Gauges, reports: int) -> ContainerLauncher:
        """`reports` is PID 1's way to the supervisor, which no command may be left."""
        return ContainerLauncher(
            self.spec.identity, self.spec.limits, gauges, may_chown=not self.guarded
        )

    def drop_capabilities(self) -> None:
        """Those that the engine gave PID 1 for loading its filter."""
        if self.spec.identity.sudo:
            if self.guarded:
                syscalls.prctl(syscalls.PR_CAPBSET_DROP, CAP_CHOWN)
            drop_capabilities(self.spec.identity)


def main() -> None:
    syscalls.prctl(syscalls.PR_SET_DUMPABLE, 0)
    syscalls.prctl(syscalls.PR_SET_NAME, b"init")
    os.umask(0o022)
    began = time.time()
    # The supervisor sends nothing more until it is answered, so no request is left in this buffer.
    with open(0, "rb", closefd=False) as stream:
        config: GuestConfig = pickle.loads(stream.read(int.from_bytes(stream.read(LENGTH_BYTES))))
        try:
            answer = _place_files(config, stream)
        except (OSError, SandboxError) as error:
            sys.exit(str(error))
    reports = os.dup(1)
    mux = Mux(os.dup(0), reports, config.requests, config.reports)
    for standard in (0, 1):
        os.dup2(null := os.open(os.devnull, os.O_RDWR), standard)
        os.close(null)
    times = partial(file_times.changed_since, began, config.spec, answer["mounts"])
    channel = _MuxChannel(mux, times, reports_times=config.reports_times)
    init = Init(channel, config.launcher(Gauges(dict(_gauges())), reports))
    guarded = set[int]()
    handlers = dict.fromkeys(OWNER_CALLS if config.guarded else (), partial(change_owner, guarded))
    # Python must never load code from the workload's files into this process.
    syscalls.look_up_calls()
    sys.meta_path.clear()
    listener = load_filters(config.filters)
    # gVisor has neither a listener nor ids for mounts.
    for target in config.guarded if listener is not None else ():
        with syscalls.closing_fd(os.open(target, os.O_PATH)) as mount:
            guarded.add(mount_of(mount))
    config.drop_capabilities()
    channel.send(answer)
    init.serve(config.spec.time_limit, listener, handlers)
    for _ in range(_SECONDS_TO_FLUSH * 10):
        if mux.has_unsent:
            mux.poll(0.1)
    os._exit(0)


def _place_files(config: GuestConfig, stream: BinaryIO) -> ContainerReady:
    spec, report = config.spec, None
    # The engine follows the image's links to a mount's place.
    mounts = sorted({*config.mounts, *map(os.path.realpath, config.mounts)})
    _free_workspace_folders(spec.workspace, mounts)
    _place_layer(config.layer, stream, mounts)
    scaffold = _place_own_files(spec, config.layer, mounts)
    if isinstance(spec, GraderSpec):
        file_times.restore(config.times, "" if spec.sees_machine else spec.workspace, mounts)
        for volume, original in config.copies.items():
            copy_tree(original, volume, left_out=mounts, only_readable=True)
        _CopySanitiser(spec, config.layer).sanitise()
        with open(REPORT, "rb") as file:
            report = json.load(file)
    kernel = os.uname().release
    return ContainerReady(type="ready", scaffold=scaffold, mounts=mounts, cut=report, kernel=kernel)


def _free_workspace_folders(path: str, mounts: Sequence[str]) -> None:
    """gVisor has no listener for renames, and passes on the EXDEV of the engine's overlay."""
    if not is_within(path, *mounts):
        with syscalls.closing_fd(os.open(path, os.O_RDONLY)) as workspace:
            is_gvisors = syscalls.file_system_type(workspace) == _V9FS_MAGIC
            if is_gvisors and is_small(path, _MAX_REBUILT_FILES, _MAX_REBUILT_BYTES):
                rebuild_beneath(workspace)


def _gauges() -> Iterator[tuple[str, int]]:
    for name, files in _GAUGES.items():
        for file in files:
            with suppress(OSError):
                yield name, os.open(f"/sys/fs/cgroup/{file}", os.O_RDONLY)
                break


class _MuxChannel:
    """PID 1's end of the mux, in the shape of a native sandbox's channel."""

    max_file_size: int | None = None
    """For each new command, while the disk is full."""

    def __init__(
        self, mux: Mux, times: Callable[[], Iterator[dict[str, int]]], *, reports_times: bool
    ) -> None:
        self._mux = mux
        self._times, self._reports_times = times, reports_times
        self._pickles: list[int] = []
        self._is_clearing = False

    def fileno(self) -> int:
        return self._mux.fileno()

    def pending(self) -> Iterator[tuple[InitRequest, list[int]]]:
        """One read may bring any number of requests. Handle each before asking for the next."""
        mux = self._mux
        mux.poll()
        while mux.arrivals:
            kind, body = mux.arrivals.popleft()
            if kind == PICKLE:
                self._pickles.append(pickled := memfd_create("pickle"))
                os.write(pickled, body)
                continue
            request: InitRequest = json.loads(body)
            if request["type"] == "resize" and (pty := mux.source_of(3 * request["key"] + 1)):
                with suppress(termios.error):
                    termios.tcsetwinsize(pty, request["size"])
            if request["type"] == "report_times":
                self._report_times()
            elif request["type"] == "list_times":
                self._list_times()
            elif request["type"] == "limit_file_size":
                _MuxChannel.max_file_size = request["size"]
                # Twice, for what was forked meanwhile.
                for _ in range(2):
                    names = filter(str.isdigit, os.listdir("/proc"))
                    limit_file_size(set(map(int, names)) - {os.getpid()}, request["size"])
            pickles, self._pickles = self._pickles, []
            self._is_clearing = request["type"] == "clear"
            yield request, pickles
            self._is_clearing = False
        if not mux.is_open:
            raise ChannelClosed

    def send(self, message: InitEvent, fds: Sequence[int] = (), flags: int = 0) -> None:
        mux = self._mux
        if message["type"] == "exited":
            mux.drain(lambda stream: stream // 3 == message["key"])
        elif self._is_clearing or message["type"] == "expired":
            mux.drain(lambda _: True)
        if message["type"] == "expired":
            self._report_times()
        mux.send(MESSAGE, json.dumps(message).encode())
        if message["type"] == "started":
            self._carry(3 * message["key"], *fds)

    def _report_times(self) -> None:
        """As the sandbox ends. The workspace is listed for the grader only once."""
        if self._reports_times:
            self._reports_times = False
            monitor.signal_everything(signal.SIGKILL)
            self._list_times()

    def _list_times(self) -> None:
        for times in self._times():
            self.send({"type": "times", "times": times})

    def _carry(self, first: int, stdin: int, stdout: int, stderr: int) -> None:
        self._mux.add_sink(first, os.dup(stdin))
        self._mux.add_source(first + 1, os.dup(stdout))
        if stderr == stdout:
            self._mux.end(first + 2)
        else:
            self._mux.add_source(first + 2, os.dup(stderr))


def _place_layer(layer: Layer, contents: BinaryIO, mounts: Sequence[str]) -> None:
    first_names: dict[Item, str] = {}
    placed: Layer = {}
    for path, item in layer.items():
        chunks = _chunks(contents, item.size if item.kind == FILE else 0)
        # A layer lists its folders first, so a link on the way means that it is damaged.
        if os.path.realpath(parent := os.path.dirname(path)) != parent:
            raise SandboxError(f"{parent} is a link")
        if _is_free(path, item.kind, mounts):
            same = (
                first_names.setdefault(item._replace(change=""), path) if item.is_shared else path
            )
            _place(path, item, chunks, same)
            placed[path] = item
        for _ in chunks:
            pass
    # Last and deepest first, since filling a folder moves its time.
    for path, item in reversed(placed.items()):
        if item.kind != GONE:
            os.chown(path, item.user, item.group, follow_symlinks=False)
            if item.kind != LINK:
                os.chmod(path, item.mode)
            os.utime(path, ns=(item.time, item.time), follow_symlinks=False)


def _place_own_files(spec: SandboxSpec, layer: Layer, mounts: Sequence[str]) -> Layer:
    """Returns them, with the folders on the way to them and to the mounts."""
    identity, written = spec.identity, []
    if isinstance(spec, GraderSpec) and spec.sees_machine:
        # The layer has the rest, as the agent left them.
        for file in (each for each in spec.files if each.path in ENGINE_FILES):
            _write_in_place(file.path, file)
        return {}
    if isinstance(spec, GraderSpec):
        spec = replace(spec, files=tuple(each for each in spec.files if _is_kept(each.path, layer)))
    for folder in {identity.home, *(os.path.dirname(file.path) for file in spec.files)}:
        for place in resolution_steps(folder):
            # An ancestor's link would send what is put here somewhere else.
            if place in layer and os.path.islink(place):
                os.unlink(place)
    if not is_within(os.path.realpath(identity.home), *mounts):
        make_home(identity)
    for file in spec.files:
        folder, name = os.path.split(file.path)
        path = os.path.join(os.path.realpath(folder), name)
        if path in ENGINE_FILES:
            _write_in_place(path, file)
        elif _is_free(path, FILE, mounts):
            write_own_file(file, identity)
            written.append(path)
    written += replace_own_stores(e for e in spec.own_stores if _is_free(e[0], FILE, mounts))
    for path in (*(tool.target for tool in spec.tools), *dict(spec.links)):
        make_reachable(path)
    for folder in spec.folders:
        if not (os.path.lexists(folder) or is_within(os.path.realpath(folder), *mounts)):
            os.makedirs(folder)
    ways = {identity.home, *spec.folders, *map(os.path.dirname, (*written, *mounts))}
    folders = {place for way in ways for place in resolution_steps(way) if place != "/"}
    return {
        path: _described(path)
        for path in sorted({*folders, *written})
        if os.path.lexists(path) and not is_within(path, *mounts)
    }


def _write_in_place(path: str, file: File) -> None:
    with open(path, "wb") as output:
        output.write(os.fsencode(file.content))


def _is_kept(path: str, layer: Layer) -> bool:
    """Whether the agent left one of the trial's own files as it was."""
    way = (layer[each] for each in with_parents([path]) if each in layer)
    return path not in layer and all(item.kind == FOLDER for item in way)


class _CopySanitiser(LinkSanitiser):
    """A container's PID 1 cannot mount, and has the agent's changes as a layer."""

    def __init__(self, spec: GraderSpec, layer: Layer) -> None:
        super().__init__(spec, -1)
        links = (path for path, item in layer.items() if item.kind == LINK and item.change)
        self._agents = set(links)

    def _given_destination(self, path: str) -> str | None:
        return None if path in self._agents else os.readlink(path)

    def _make_blanks(self) -> None:
        """The engine has mounted the file."""

    def _cover(self, path: str) -> None:
        if os.path.islink(path) or os.statvfs(path).f_flag & os.ST_RDONLY:
            raise SandboxError(f"the agent left a link at {path}, in a mount, that cannot be cut")
        shutil.rmtree(path)
        os.mkdir(path)


def _is_free(path: str, kind: str, mounts: Sequence[str]) -> bool:
    """Replacing a folder that holds a mount would empty the host's folder behind that."""
    holds_one = any(is_within(mount, path) for mount in mounts)
    return not is_within(path, *mounts) and (kind == FOLDER or not holds_one)


def _place(path: str, item: Item, chunks: Iterator[bytes], first_name: str) -> None:
    if item.kind == FOLDER and os.path.isdir(path) and not os.path.islink(path):
        return
    clear(path)
    if item.kind == FOLDER:
        os.mkdir(path)
    elif item.kind == LINK:
        os.symlink(item.content, path)
    elif item.kind == PIPE:
        os.mkfifo(path)
    elif first_name != path:
        os.link(first_name, path)
    elif item.kind == FILE and write_file(None, path, chunks) != item.content:
        raise SandboxError(f"the content of {path} is not what was recorded")


def _chunks(contents: BinaryIO, size: int) -> Iterator[bytes]:
    while size and (chunk := contents.read(min(size, _CHUNK))):
        size -= len(chunk)
        yield chunk


def _described(path: str) -> Item:
    item = item_of(-1, path, 0)
    if item.kind != FILE:
        return item
    with open(path, "rb") as file:
        return item._replace(content=digest_of(file.fileno(), item.size))
