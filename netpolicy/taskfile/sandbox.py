"""Reads what a sandbox holds: the `sandbox` and `credentials` sections, and all `limits`."""

import os
import posixpath
import re
import stat
import unicodedata
from dataclasses import replace
from decimal import Decimal
from pathlib import Path, PurePosixPath

from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.images import LocalImage
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import open_rule
from tightbox.netpolicy.task import (
    DEFAULT_TIME_LIMIT,
    GVISOR,
    Limits,
    Mount,
    SandboxConfig,
    Service,
    Tool,
)
from tightbox.netpolicy.taskfile import keys, scalars
from tightbox.netpolicy.taskfile.nodes import Entry, Node, Section
from tightbox.system.layout import WORKSPACE

_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,511}")
_USER_AND_GROUP = re.compile(r"[0-9]{1,10}|[\w.-]{1,32}:[\w.-]{1,32}", re.ASCII)
_WITHOUT_IMAGE = {
    "rootfs": "The image is the operating system. Remove it.",
    "tools": "Install the tools in the image, or with setup.",
}
NO_SUDO_ON_GVISOR = "cannot work on gVisor, which ignores set-id bits. Run as root, or use runc."

MIB = 1024**2
MAX_SIZE = 1024**5
# The scheduler's least quota is 1 ms, of a 100 ms period.
MIN_CPUS = Decimal("0.01")
MAX_CPUS = 8192

_CPUS = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9}) *(m|cpus?|cores?)?")

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")

_CREDENTIAL_NAME = re.compile(r"\w[\w .-]{0,63}")
NEVER_WHOLE_IN_A_HEADER = (CredentialKind.AWS, CredentialKind.SSH_KEY, CredentialKind.DATABASE_URL)


def read_sandbox(node: Node, usual_user: str = "root") -> SandboxConfig:
    """`usual_user` is the default on the host's system. Another may keep its programs in /root."""
    section = node.section(keys.SANDBOX)
    time_limit, limits = read_limits(section, DEFAULT_TIME_LIMIT)
    has_image = "image" in section or "build" in section
    spec = SandboxConfig(
        backend=section.choice("backend"),
        workspace=section.read("workspace", scalars.read_folder, None),
        workdir=section.read("workdir", _read_workdir, None),
        user=section.read("user", _read_image_user if has_image else scalars.read_user, "root"),
        env=section.read("env", _read_environment, {}),
        time_limit=time_limit,
        limits=limits,
        rootfs=section.read("rootfs", _read_rootfs, None),
        tools=section.read("tools", read_tools, ()),
        services=section.each("services", _read_service),
        sudo=section.flag("sudo"),
        storage=section.choice("storage") or None,
    )
    spec = _with_container_keys(spec, section)
    if spec.borrows_system and "user" not in section:
        spec = replace(spec, user=usual_user)
    if has_image and "user" in section:
        spec = replace(spec, insists_on_root=spec.user == "root")
    taken = {spec.workdir or WORKSPACE: "sandbox.workspace"} if spec.workspace else {}
    return replace(spec, mounts=section.each("mounts", lambda item: _read_mount(item, taken)))


def _with_container_keys(spec: SandboxConfig, section: Section) -> SandboxConfig:
    def refuse(key: str, cause: str) -> None:
        if key in section:
            section.node.source.problems.append(section[key].error(cause).problem)

    if not (uses_engine := spec.capabilities.uses_engine):
        refuse("runtime", 'is for containers. Add "backend: docker", or remove it.')
    if not (spec.capabilities.needs_image or "image" in section or "build" in section):
        return spec
    for key, remedy in _WITHOUT_IMAGE.items():
        refuse(key, f"is for a sandbox with no image. {remedy}")
    if "image" in section:
        refuse("build", 'cannot stand beside "image". Keep one of the two.')
    elif "build" not in section:
        refuse("backend", 'is docker, which needs an "image" or a folder to "build". Add one.')
    if spec.sudo and section.choice("runtime") == GVISOR:
        refuse("sudo", NO_SUDO_ON_GVISOR)
    return replace(
        spec,
        image=section.read("image", read_image, None),
        build=section.read("build", _read_build, None),
        runtime=section.choice("runtime") if uses_engine else None,
    )


def read_image(node: Node) -> str:
    if local := LocalImage.parse(node.word()):
        if not local.path:
            raise node.bad_value(f"which has no path. Write one like {local.kind}:./image.")
        path = replace(node, value=local.path).host_path()
        if stat.S_ISDIR(scalars.mode_of(path, node)) != (local.kind == "oci"):
            raise node.bad_value(
                "but a layout's folder goes after oci:, and a file after docker-archive:."
            )
        return str(replace(local, path=str(path)))
    if not _REFERENCE.fullmatch(name := node.word()) or ".." in name:
        raise node.bad_value("which is not an image's name. Write one like python:3.13-slim.")
    return name


def _read_image_user(node: Node) -> str:
    """An image has accounts of its own, so Docker's forms with numbers and a group work too."""
    return node.word() if _USER_AND_GROUP.fullmatch(node.word()) else scalars.read_user(node)


def _read_workdir(node: Node) -> str:
    if not (path := node.word()).startswith("/"):
        example = quoted("/" + (path.lstrip("~./") or "app"))
        raise node.bad_value(f"which is not absolute. Write a path like {example}.")
    return check_inner_path(path, node)


def _read_build(node: Node) -> Path:
    folder = scalars.read_folder(node)
    if not (folder / "Dockerfile").is_file():
        raise node.error(f"names {folder}, which has no Dockerfile. Name a folder that has one.")
    return folder


def _read_rootfs(node: Node) -> Path:
    path = node.host_path()
    if re.fullmatch(r"[\w./-]+:[\w.-]+", node.word()) and not os.path.lexists(path):
        raise node.bad_value("which looks like an image's name. Export it, and name the tar file.")
    mode = scalars.mode_of(path, node)
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise node.error(f"names {path}, a socket, pipe or device. Name a folder or a tar file.")
    if path == path.parent:
        raise node.bad_value("the host's own root. Remove the key to borrow the host's system.")
    return path


def read_limits(owner: Section, default_time: float) -> tuple[float, Limits]:
    """The time limit and the other limits that `owner` states."""
    section = owner.section("limits")
    has_artifacts = "artifacts" in section.keys
    return section.read("time", scalars.read_duration, default_time), Limits(
        cpus=section.read("cpus", _read_cpus, None),
        memory=section.read("memory", lambda value: _read_size(value, 16 * MIB), None),
        disk=section.read("disk", lambda value: _read_size(value, MIB), None),
        processes=section.read("processes", lambda value: value.integer(keys.PROCESSES), None),
        output=section.read("output", _read_size, None),
        artifacts=section.read("artifacts", _read_size, None) if has_artifacts else None,
        line=section.node.line if "limits" in owner else 0,
    )


def _read_cpus(node: Node) -> float:
    found = _CPUS.fullmatch(node.word().lower())
    if not found:
        raise node.bad_value("which is not a number of CPUs. Write one like 2, 0.5 or 500m.")
    cpus = Decimal(found[1]) / (1000 if found[2] == "m" else 1)
    if not MIN_CPUS <= cpus <= MAX_CPUS:
        raise node.bad_value(
            f"which is out of range. Write a number from {MIN_CPUS} (10m) to {MAX_CPUS}."
        )
    return float(cpus)


def _read_size(node: Node, lowest: int = 1) -> int:
    size = scalars.read_size(node)
    if size < lowest:
        cause = "which counts bytes, and is" if node.word().isdigit() else "which is"
        raise node.bad_value(f"{cause} too little to start in. Write {lowest // MIB}MiB or more.")
    if size > MAX_SIZE:
        raise node.bad_value(f"which is out of range. Write {MAX_SIZE // 1024**4}TiB or less.")
    return size


def read_tools(node: Node) -> tuple[Tool, ...]:
    tools: dict[str, Tool] = {}
    for tool in node.each(_read_tool):
        tools.setdefault(tool.name, tool)
    return tuple(tools.values())


def _read_tool(node: Node) -> Tool:
    name = node.word()
    if "/" in name or name in (".", ".."):
        example = name.rpartition("/")[2].strip(".") or "node"
        raise node.bad_value(
            f"which is a path. Write a name like {quoted(example)}, and put its folder on PATH."
        )
    if re.search(r"[\s,;]", name):
        raise node.bad_value("which is not one program's name. Write a list like [node, npm].")
    return Tool(name, node.line)


def _read_service(node: Node) -> Service:
    section = node.section(keys.SERVICE)
    ready = section.read("ready", scalars.read_command, None)
    user = section.read("user", scalars.read_user, None)
    timeout = section.read("timeout", scalars.read_duration, Service("").timeout)
    return Service(scalars.read_command(section["run"]), ready, user, timeout, node.line)


def _read_environment(node: Node) -> dict[str, str]:
    if not (node.is_mapping or node.is_null):
        node = replace(node, value=list(node.each(_read_assignment)), is_mapping=True)
    variables = {}
    for name, value in node.entries(str.strip).items():
        with node.source.collect_errors():
            variables[scalars.check_variable_name(name, value)] = _read_variable(value)
    return variables


def _read_assignment(node: Node) -> Entry:
    name, equals, value = node.text().partition("=")
    if not equals:
        raise node.bad_value('which has no value, and nothing is inherited. Write "NAME: value".')
    return Entry(name, node.line, replace(node, value=value, is_plain=False))


def _read_variable(node: Node) -> str:
    text = node.text()
    if node.is_plain and not text:
        raise node.error('has no value, and nothing is inherited. Write "" for an empty one.')
    if "\0" in text:
        raise node.error("has a zero byte, which no variable can hold. Remove it.")
    return text


def _read_mount(node: Node, taken: dict[str, str]) -> Mount:
    if isinstance(node.value, str):
        source, target, *_ = [*node.word().split(":"), "/data"]
        raise node.bad_value(f"which is not a mount. Write {{source: {source}, target: {target}}}.")
    section = node.section(keys.MOUNT)
    writable = section.flag("writable")

    source_path = section["source"].host_path()
    mode = scalars.mode_of(source_path, section["source"])
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise section["source"].error(
            f"names {source_path}, a socket, pipe or device, which would be a way out of the "
            "sandbox. Mount a folder or a regular file."
        )
    target = section["target"].word()
    if not target.startswith("/"):
        example = quoted("/" + target.lstrip("~./"))
        raise section["target"].bad_value(f"which is not absolute. Write a path like {example}.")
    target = check_inner_path(target, section["target"])
    if taken.setdefault(target, node.where) != node.where:
        raise section["target"].bad_value(f"which {taken[target]} already fills. Choose another.")
    return Mount(source_path, target, writable, node.line)


def check_inner_path(path: str, node: Node) -> str:
    """Normalise an absolute path in the sandbox, and refuse one that a task may not fill."""
    path = posixpath.normpath("/" + path.lstrip("/"))
    if path == "/" or any(PurePosixPath(path).is_relative_to(top) for top in _KERNEL_FOLDERS):
        raise node.bad_value(
            "but /, /proc, /sys and /dev belong to the sandbox itself. Choose another place."
        )
    return path


class CredentialReader:
    """Remembers the names, variables and files that are taken, so that none is used twice."""

    def __init__(self, sandbox: SandboxConfig, policy: Policy) -> None:
        self._reachable = [rule.host for rule in policy.allow if not rule.is_tcp]
        self._reachable += [mock.host for mock in policy.mocks]
        self._reachable += map(HostPattern, policy.replay.hosts if policy.replay else ())
        self._policy = policy
        self._sandbox = sandbox
        self._names: dict[str, str] = {}
        self._variables = dict.fromkeys(sandbox.env, "sandbox.env")
        self._files: dict[str, str] = {}
        self._workspace = sandbox.workdir or WORKSPACE
        self._folders = {self._workspace, sandbox.home}

    def read(self, node: Node) -> CredentialSpec:
        section = node.section(keys.CREDENTIAL)
        if "env" not in section and "file" not in section:
            raise node.error('is planted nowhere. Add "env", "file" or both.')
        env = section.read("env", self._read_variable, None)
        file = section.read("file", self._read_file, None)
        name = self._read_name(section["name"])
        kind = CredentialKind(section.choice("kind"))
        for key in ("use_at", "real_from_env"):
            if key in section and kind in NEVER_WHOLE_IN_A_HEADER:
                raise section[key].error(
                    f"does not fit the kind {kind}, which is not sent whole in a header. Remove it."
                )
        if "real_from_env" in section and not ("use_at" in section and section["use_at"].items()):
            raise section["real_from_env"].error(
                'has nowhere to be used. Add "use_at" with the hosts that may receive it.'
            )
        use_at = tuple(dict.fromkeys(section.each("use_at", self._read_place_of_use)))
        real_from_env = section.read("real_from_env", scalars.read_caller_variable, None)
        return CredentialSpec(name, kind, env, file, node.line, use_at, real_from_env)

    def _read_place_of_use(self, node: Node) -> HostPattern:
        host = scalars.read_place_of_use(node)
        if not (any(map(host.overlaps, self._reachable)) or open_rule(self._policy, host)):
            raise node.bad_value(
                "which no HTTP allow rule or mock covers. Add it to network.allow, or remove it."
            )
        return host

    def _read_name(self, node: Node) -> str:
        name = unicodedata.normalize("NFC", node.word())
        if not _CREDENTIAL_NAME.fullmatch(name):
            raise node.bad_value("which is not a name. Use up to 64 letters, digits and dashes.")
        return _claim(self._names, name, node)

    def _read_variable(self, node: Node) -> str:
        return _claim(self._variables, scalars.check_variable_name(node.word(), node), node)

    def _read_file(self, node: Node) -> str:
        typed = node.word()
        if typed.startswith(("~", "$")) and not typed.startswith("~/"):
            raise node.bad_value('which is not expanded. Start with "~/" for the home folder.')
        in_home = typed.startswith("~/")
        base = self._sandbox.home if in_home else self._workspace
        relative = typed[2:].lstrip("/") if in_home else typed
        path = check_inner_path(posixpath.join(base, relative), node)
        parents = [str(parent) for parent in PurePosixPath(path).parents]

        if typed.endswith("/") or path in self._folders:
            raise node.bad_value("which is a folder. Name a file in it.")
        for mount in self._sandbox.mounts:
            if mount.target in (path, *parents) or mount.target.startswith(f"{path}/"):
                raise node.bad_value(
                    f"which meets the mount at {mount.target} (line {mount.line}), and nothing is "
                    "planted in the host's files. Choose a place outside it."
                )
        if any(parent in self._files for parent in parents):
            raise node.bad_value("which is beneath another credential's file. Choose another.")
        _claim(self._files, path, node)
        self._folders.update(parents)

        if typed.startswith("/") or base not in parents:
            return path
        return ("~/" if in_home else "") + posixpath.relpath(path, base)


def _claim(owners: dict[str, str], value: str, node: Node) -> str:
    if value in owners:
        raise node.bad_value(f"which {owners[value]} already uses. Choose another.")
    owners[value] = node.where
    return value
