"""Reads the `credentials` section: what to mint, and where to plant it."""

import posixpath
import re
import unicodedata
from pathlib import PurePosixPath

from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import SandboxConfig
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.nodes import Node
from tightbox.netpolicy.taskfile.sandbox import check_inner_path
from tightbox.netpolicy.taskfile.scalars import (
    check_variable_name,
    read_caller_variable,
    read_place_of_use,
)
from tightbox.system.layout import WORKSPACE

_NAME = re.compile(r"\w[\w .-]{0,63}")
NEVER_WHOLE_IN_A_HEADER = (CredentialKind.AWS, CredentialKind.SSH_KEY, CredentialKind.DATABASE_URL)


class CredentialReader:
    """Remembers the names, variables and files that are taken, so that none is used twice."""

    def __init__(self, sandbox: SandboxConfig, policy: Policy) -> None:
        self._reachable = [rule.host for rule in policy.allow if not rule.is_tcp]
        self._reachable += [mock.host for mock in policy.mocks]
        self._reachable += map(HostPattern, policy.replay.hosts if policy.replay else ())
        self._sandbox = sandbox
        self._names: dict[str, str] = {}
        self._variables = dict.fromkeys(sandbox.env, "sandbox.env")
        self._files: dict[str, str] = {}
        self._folders = {WORKSPACE, sandbox.home}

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
        real_from_env = section.read("real_from_env", read_caller_variable, None)
        return CredentialSpec(name, kind, env, file, node.line, use_at, real_from_env)

    def _read_place_of_use(self, node: Node) -> HostPattern:
        host = read_place_of_use(node)
        if not any(host.overlaps(reachable) for reachable in self._reachable):
            raise node.bad_value(
                "which no HTTP allow rule or mock covers. Add it to network.allow, or remove it."
            )
        return host

    def _read_name(self, node: Node) -> str:
        name = unicodedata.normalize("NFC", node.word())
        if not _NAME.fullmatch(name):
            raise node.bad_value("which is not a name. Use up to 64 letters, digits and dashes.")
        return _claim(self._names, name, node)

    def _read_variable(self, node: Node) -> str:
        return _claim(self._variables, check_variable_name(node.word(), node), node)

    def _read_file(self, node: Node) -> str:
        typed = node.word()
        if typed.startswith(("~", "$")) and not typed.startswith("~/"):
            raise node.bad_value('which is not expanded. Start with "~/" for the home folder.')
        in_home = typed.startswith("~/")
        base = self._sandbox.home if in_home else WORKSPACE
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
