"""Converts one Compose service into a task's: its command, container, mounts and limits."""

import os
import platform
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator
from ipaddress import ip_address
from pathlib import Path

from tightbox.netpolicy import task
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.task import ComposeService, Condition, Healthcheck, Limits, SandboxConfig
from tightbox.netpolicy.taskfile import keys, sandbox
from tightbox.sandboxes.compose.project import Project
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.compose.refusals import Refusals, as_node
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import DEFAULT_ADDRESS
from tightbox.sandboxes.docker.guest_init import ENGINE_FILES
from tightbox.system.paths import is_within

_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_PORTS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(/(?:tcp|udp))?")
_RESTARTS = {
    **dict.fromkeys(("no", "false"), "no"),
    **dict.fromkeys(("always", "unless-stopped"), "always"),
    "on-failure": "on-failure",
}
_HEALTH_KEYS = ("test", "interval", "timeout", "retries", "start_period", "start_interval")

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

_MOUNT_FIELDS = ("type", "source", "target", "read_only", "consistency", "bind", "volume", "tmpfs")
_MOUNT_OPTIONS = {"", "ro", "rw", "cached", "consistent", "delegated"}
_TMPFS_OPTION = re.compile(r"r[ow]|(no)?exec|nosuid|nodev|(size|mode|uid|gid|nr_inodes)=\w+")

_NUMBER = r"([0-9]{1,16}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})"
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TIME = re.compile(f"{_NUMBER}({'|'.join(_SECONDS_IN)})")
_LEAST_MEMORY = 16 * sandbox.MIB


def service_of(project: Project, name: str, refusals: Refusals) -> ComposeService:
    """What a service runs, waits for and is called. `sandbox_of` gives the rest."""
    service, read = project.services[name], refusals.read
    names = read(service, lambda _: list(_names(project, name)), [])
    ports = (read(each, _ports, ()) for each in service["expose"].items())
    hosts = service["extra_hosts"].items()
    return ComposeService(
        name,
        host_names=tuple(filter(None, (read(each, _host_name, None) for each in names))),
        entrypoint=read(service["entrypoint"], _words, None),
        command=read(service["command"], _words, None),
        working_dir=read(service["working_dir"], _folder, None),
        user=read(service["user"], _user, None),
        healthcheck=read(service["healthcheck"], lambda v: _health(v, refusals), Healthcheck()),
        needs=read(service, lambda _: tuple(dict(_needs(project, name, refusals)).items()), ()),
        ports=tuple(port for each in ports for port in each),
        restart=read(service["restart"], _restart, "no"),
        keeps_input_open=any(read(service[key], Value.flag, None) for key in ("stdin_open", "tty")),
        extra_hosts=tuple(row for each in hosts for row in read(each, _host_rows, ())),
        is_cut_off=read(service, lambda _: project.is_cut_off(name), False),
        line=service.line,
    )


def _names(project: Project, name: str) -> Iterator[Value]:
    service = project.services[name]
    yield service.holding(name)
    yield from (*service["hostname"].items(), *service["container_name"].items())
    for joining in service["networks"].entries().values():
        yield from joining["aliases"].items()
    for link in (each for other in project.services.values() for each in other["links"].items()):
        linked, _, alias = link.text().partition(":")
        if linked == name and alias:
            yield link.holding(alias)


def _host_name(value: Value) -> str:
    if not _HOST_NAME.fullmatch(name := value.text()):
        raise value.error(f"{quoted(name)} cannot be a host's name. Use letters, digits and -.")
    return name


def _host_rows(value: Value) -> tuple[tuple[str, str], ...]:
    """The engine's name for the host is left out, so the gateway judges that name as any other."""
    name, _, addresses = value.text().partition("=")
    listed = [each.strip("[]") for each in addresses.split(",") if each != "host-gateway"]
    try:
        return tuple((_host_name(value.holding(name)), str(ip_address(each))) for each in listed)
    except ValueError:
        raise value.error(
            f'extra_hosts has {quoted(value.text())}. Write one like "db.test=192.0.2.1".'
        ) from None


def _words(value: Value) -> tuple[str, ...]:
    try:
        words = value.texts() if isinstance(value.data, list) else shlex.split(value.text())
    except ValueError:
        raise value.error(f"{value.key} has a quote that never closes. Close it.") from None
    if any("\0" in word for word in words):
        raise value.error(f"{value.key} has a zero byte, which no command can hold. Remove it.")
    return () if words == [""] else tuple(words)


def _folder(value: Value) -> str | None:
    if value and not re.fullmatch(r"/[^\0]*", value.text()):
        raise value.error('working_dir is not an absolute path. Start it with "/".')
    return posixpath.normpath(value.text()) if value else None


def _user(value: Value) -> str | None:
    if value and not re.fullmatch(r"[\w.-]+(:[\w.-]+)?", value.text()):
        raise value.error(f'user is {quoted(value.text())}. Write one like agent or "1000:1000".')
    return value.text() or None


def _restart(value: Value) -> str:
    if not (policy := _RESTARTS.get(value.text().lower() or "no")):
        raise value.error(
            f"restart is {quoted(value.text())}. Write no, always, unless-stopped or on-failure."
        )
    return policy


def _ports(value: Value) -> tuple[str, ...]:
    if not (found := _PORTS.fullmatch(value.text().strip())):
        raise value.error(f"expose has {quoted(value.text())}. Write a port like 80 or 53/udp.")
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
    return tuple(f"{number}{found[3] or '/tcp'}" for number in numbers)


def _health(value: Value, refusals: Refusals) -> Healthcheck:
    refusals.only(value, "healthcheck", (*_HEALTH_KEYS, "disable"))
    if value["disable"].flag():
        return Healthcheck(("NONE",))
    return Healthcheck(
        refusals.read(value["test"], _test, None),
        refusals.read(value["interval"], _seconds, None),
        refusals.read(value["timeout"], _seconds, None),
        refusals.read(value["retries"], _count, None),
        refusals.read(value["start_period"], _seconds, None),
    )


def _test(value: Value) -> tuple[str, ...]:
    test = _words(value) if isinstance(value.data, list) else ("CMD-SHELL", value.text())
    if test[:1] != ("NONE",) and not (len(test) > 1 and test[0] in ("CMD", "CMD-SHELL")):
        raise value.error('A test that is a list starts with "CMD" or "CMD-SHELL". Add one.')
    return test


def _needs(project: Project, name: str, refusals: Refusals) -> Iterator[tuple[str, Condition]]:
    service = project.services[name]
    wanted, links = service["depends_on"], service["links"].items()
    terms = {each.text().partition(":")[0]: each.holding({}) for each in links}
    for other, each in (terms | wanted.entries()).items():
        where = f"services.{name}.depends_on.{other}"
        refusals.only(each, where, ("condition", "required", "restart"))
        condition = each["condition"].text() or Condition.STARTED
        if condition not in Condition:
            refusals.add(each, f"{where} has no such condition. Use: {', '.join(Condition)}.")
        elif other in project.services:
            yield other, Condition(condition)
        elif not each["required"] or each["required"].flag():
            refusals.add(
                each, f"{name} depends on {other}, which is not a service. Check the name."
            )


class Storage:
    """One service's mounts, sorted by kind. Making it reports those that are refused."""

    def __init__(self, project: Project, name: str, refusals: Refusals) -> None:
        self.mounts: list[task.Mount] = []
        self.volumes: list[task.Volume] = []
        self.tmpfs: dict[str, str] = {}
        self.folders: list[str] = []
        """The targets of volumes that need be no more than folders."""
        self.places: dict[str, Value] = {}
        """By target."""
        self._project, self._refusals = project, refusals
        self._where = f"services.{name}"
        service = project.services[name]
        for mount in service["volumes"].entries().values():
            with refusals.collect_errors():
                self._add(mount)
        for item in service["tmpfs"].items():
            with refusals.collect_errors():
                target, _, options = item.text().partition(":")
                self._add_tmpfs(item.holding(target), list(filter(None, options.split(","))))
        self._settle_own_volumes()
        self._refuse_nesting()

    def _add(self, mount: Value) -> None:
        where = f"{self._where}.volumes"
        self._refusals.only(mount, where, (*_MOUNT_FIELDS, "options"))
        for option in sorted(set(mount["options"].text().split(",")) - _MOUNT_OPTIONS):
            self._refusals.add(mount, f"{where} cannot have {quoted(option)}. Remove it.")
        self._refusals.only(mount["bind"], f"{where}.bind", ("create_host_path",))
        self._refusals.only(mount["volume"], f"{where}.volume", ())
        self._refusals.only(mount["tmpfs"], f"{where}.tmpfs", ("size",))
        is_writable = not mount["read_only"].flag()
        match mount["type"].text():
            case "bind":
                source, target = self._source(mount), self._claim(mount["target"])
                self.mounts.append(task.Mount(source, target, line=mount.line))
            case "volume":
                self._add_volume(mount["source"].text(), mount["target"], is_writable)
            case "tmpfs":
                sizes = [f"size={_size(each)}" for each in mount["tmpfs"]["size"].items()]
                self._add_tmpfs(mount["target"], ["rw" if is_writable else "ro", *sizes])
            case kind:
                raise mount.error(f"{where} has the type {kind}. Use bind, volume or tmpfs.")

    def _source(self, mount: Value) -> Path:
        source = Path(os.path.realpath(mount["source"].text()))
        addresses = (DEFAULT_ADDRESS, os.environ.get("DOCKER_HOST") or DEFAULT_ADDRESS)
        sockets = (os.path.realpath(each.removeprefix("unix://")) for each in addresses)
        if any(Path(each).is_relative_to(source) for each in sockets):
            cause = "would give it the engine's socket, and so the host. Remove the mount."
        elif not source.exists():
            cause = "does not exist. Make it, or remove the mount."
        elif not (source.is_dir() or source.is_file()):
            cause = "is a socket, pipe or device, and so a way out. Remove the mount."
        elif not mount["read_only"].flag():
            cause = 'is writable, so samples would share it. Add ":ro", or use a named volume.'
        else:
            return source
        raise mount.error(f"{self._where}.volumes: {source} {cause}")

    def _add_volume(self, name: str, target: Value, is_writable: bool) -> None:
        users = [
            each
            for service in self._project.services.values()
            for each in service["volumes"].entries().values()
            if name and each["source"].data == name
        ]
        place = self._claim(target)
        if len(users) > 1 or not is_writable:
            self.volumes.append(task.Volume(name or f"{self._where}{place}", place, is_writable))
        else:
            self.folders.append(place)

    def _settle_own_volumes(self) -> None:
        """The container's own files are what an unshared volume would be, but not in a mount."""
        mounts = self.places.keys() - self.folders
        for place in list(self.folders):
            if is_within(place, *mounts):
                self.folders.remove(place)
                self.volumes.append(task.Volume(f"{self._where}{place}", place))
            else:
                del self.places[place]

    def _add_tmpfs(self, target: Value, options: list[str]) -> None:
        for option in options:
            if not _TMPFS_OPTION.fullmatch(option):
                raise target.error(f"{self._where}.tmpfs cannot have {quoted(option)}. Remove it.")
        self.tmpfs[self._claim(target)] = ",".join(options)

    def _claim(self, target: Value) -> str:
        with as_node(target, f"A mount's target in {self._where}") as node:
            if not posixpath.isabs(node.word()):
                raise node.bad_value('which is not absolute. Start it with "/".')
            path = sandbox.check_inner_path(node.word(), node)
            if is_within(path, runtime_bundle.INSIDE, *ENGINE_FILES):
                raise node.bad_value("which is tightbox's own. Choose another place.")
            if self.places.setdefault(path, target) is not target:
                raise node.bad_value("which another mount fills. Remove one of them.")
        return path

    def _refuse_nesting(self) -> None:
        for volume in self.volumes:
            for path, place in self.places.items():
                if path != volume.target and is_within(path, volume.target):
                    self._refusals.add(
                        place,
                        f"{self._where} mounts {path} inside a shared volume, where another "
                        "service could put a link in its way. Mount it elsewhere.",
                    )


def sandbox_of(service: Value, where: str, storage: Storage, refusals: Refusals) -> SandboxConfig:
    """A service's container: its image, variables, mounts and limits."""

    def image(value: Value) -> str:
        with as_node(value, f"{where}.image") as node:
            return sandbox.read_image(node)

    def runtime(value: Value) -> str:
        with as_node(value, f"{where}.runtime") as node:
            return node.choice([task.RUNC, task.GVISOR])

    refusals.read(service["platform"], _check_platform, None)
    build, recipe = refusals.read(
        service["build"], lambda value: _build(value, where, refusals), (None, None)
    )
    return SandboxConfig(
        backend="docker",
        env=refusals.read(service["environment"], _variables, {}),
        mounts=tuple(storage.mounts),
        limits=refusals.read(service, lambda _: limits_of(service, refusals), Limits()),
        image=None if service["build"] else refusals.read(service["image"], image, None),
        build=build,
        runtime=refusals.read(service["runtime"], runtime, task.RUNC),
        recipe=recipe,
        volumes=tuple(storage.volumes),
        tmpfs=tuple(storage.tmpfs.items()),
    )


def _variables(value: Value) -> dict[str, str]:
    given = {name: each for name, each in value.entries().items() if each.data is not None}
    for name, each in given.items():
        if not re.fullmatch(r"[^=\0]+", name) or "\0" in each.text():
            raise each.error("This variable has no name, or holds a zero byte. Remove it.")
    return {name: each.text() for name, each in given.items()}


def limits_of(service: Value, refusals: Refusals) -> Limits:
    def limit[T](key: str, deployed: str, read: Callable[[Value], T]) -> T | None:
        own, other = service[key], service["deploy"]["resources"]["limits"][deployed]
        first, second = (refusals.read(each, read, None) for each in (own, other))
        if first and second and first != second:
            refusals.add(other, f"{deployed} differs from {key} on line {own.line}. Keep one.")
        return first or second

    return Limits(
        cpus=limit("cpus", "cpus", _cpus),
        memory=limit("mem_limit", "memory", _memory),
        processes=limit("pids_limit", "pids", _processes),
        line=service.line,
    )


def _build(build: Value, where: str, refusals: Refusals) -> tuple[Path, task.Recipe]:
    refusals.only(build, f"{where}.build", ("context", "dockerfile", "args", "target", "network"))
    if (network := build["network"].text()) not in ("", "default", "none"):
        refusals.add(build["network"], f"{where}.build.network can be default or none. Remove it.")
    folder = Path(build["context"].text()).resolve()
    file = Path(os.path.realpath(folder / (build["dockerfile"].text() or "Dockerfile")))
    if not (file.is_file() and file.is_relative_to(folder)):
        raise build.error(
            f"{where}.build needs {file}, which is not a file in the folder {folder}. Check "
            "context and dockerfile."
        )
    args = build["args"]
    for name, each in args.entries().items():
        if each.data is None:
            raise each.error(f'{where}.build.args has no value for {name}. Write "${{{name}}}".')
    pairs = tuple(sorted(_variables(args).items()))
    name, target = str(file.relative_to(folder)), build["target"].text() or None
    return folder, task.Recipe(name, pairs, target, is_offline=network == "none")


def _check_platform(value: Value) -> None:
    own = platform.machine()
    system, _, architecture = value.text().partition("/")
    names = ("", own, _ARCHITECTURES.get(own))
    if system != "linux" or architecture.partition("/")[0] not in names:
        raise value.error(f"platform is {value.text()}, and this host is linux/{own}. Remove it.")


def _size(value: Value) -> int:
    """Every unit is a power of 1024."""
    if not (size := re.fullmatch(rf"{_NUMBER} ?(?:([kmgt])i?)?b?", value.text().strip().lower())):
        raise _bad(value, "a size like 512m or 2gb")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def _memory(value: Value) -> int | None:
    if (size := _size(value)) and not _LEAST_MEMORY <= size <= sandbox.MAX_SIZE:
        raise _bad(value, "a size from 16m to 1024t")
    return size or None


def _cpus(value: Value) -> float | None:
    cpus = float(text) if re.fullmatch(_NUMBER, text := value.text().strip()) else -1
    if cpus and not float(sandbox.MIN_CPUS) <= cpus <= sandbox.MAX_CPUS:
        raise _bad(value, f"a number from {sandbox.MIN_CPUS} to {sandbox.MAX_CPUS}")
    return cpus or None


def _processes(value: Value) -> int | None:
    if (count := _count(value)) and count not in keys.PROCESSES:
        raise _bad(value, f"a number from 2 to {keys.PROCESSES[-1]}")
    return count or None


def _count(value: Value) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := value.text().strip()):
        raise _bad(value, "a whole number above 0")
    return int(text)


def _seconds(value: Value) -> float:
    text = value.text().strip()
    if text != "0" and (not text or _TIME.sub("", text)):
        raise _bad(value, "a length of time like 5s or 1m30s")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in _TIME.findall(text))


def _bad(value: Value, wanted: str) -> Exception:
    return value.error(f"{value.key} is {quoted(value.text())}. Write {wanted}.")
