"""Converts a Compose service's binds, volumes and tmpfs mounts."""

import os
import posixpath
import re
from pathlib import Path

from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.task import Mount, Volume
from tightbox.netpolicy.taskfile.sandbox import check_inner_path
from tightbox.sandboxes.compose.project import Project
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.compose.refusals import Refusals, as_node
from tightbox.sandboxes.compose.units import bytes_of
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import DEFAULT_ADDRESS
from tightbox.sandboxes.docker.guest_init import ENGINE_FILES
from tightbox.system.paths import is_within

_FIELDS = ("type", "source", "target", "read_only", "consistency", "bind", "volume", "tmpfs")
_OPTIONS = {"", "ro", "rw", "cached", "consistent", "delegated"}
_TMPFS_OPTION = re.compile(r"r[ow]|(no)?exec|nosuid|nodev|(size|mode|uid|gid|nr_inodes)=\w+")
_OUTLIVES = "would outlive the sample, or be shared with others. Remove it."


def refuse_lasting_volumes(project: Project, refusals: Refusals) -> None:
    for name, volume in project.root["volumes"].entries().items():
        causes = dict.fromkeys(("external", "name", "driver", "driver_opts"), _OUTLIVES)
        local = ["driver"] * (volume["driver"].data == "local")
        refusals.only(volume, f"volumes.{name}", ("labels", *local), causes)


class Storage:
    """One service's mounts, sorted by kind. Making it reports those that are refused."""

    def __init__(self, project: Project, name: str, refusals: Refusals) -> None:
        self.mounts: list[Mount] = []
        self.volumes: list[Volume] = []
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
        self._refusals.only(mount, where, (*_FIELDS, "options"))
        for option in sorted(set(mount["options"].text().split(",")) - _OPTIONS):
            self._refusals.add(mount, f"{where} cannot have {quoted(option)}. Remove it.")
        self._refusals.only(mount["bind"], f"{where}.bind", ("create_host_path",))
        self._refusals.only(mount["volume"], f"{where}.volume", ())
        self._refusals.only(mount["tmpfs"], f"{where}.tmpfs", ("size",))
        is_writable = not mount["read_only"].flag()
        match mount["type"].text():
            case "bind":
                source = self._source(mount)
                self.mounts.append(Mount(source, self._claim(mount["target"]), line=mount.line))
            case "volume":
                self._add_volume(mount["source"].text(), mount["target"], is_writable)
            case "tmpfs":
                sizes = [f"size={bytes_of(each)}" for each in mount["tmpfs"]["size"].items()]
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
            self.volumes.append(Volume(name or f"{self._where}{place}", place, is_writable))
        else:
            self.folders.append(place)

    def _settle_own_volumes(self) -> None:
        """The container's own files are what an unshared volume would be, but not in a mount."""
        mounts = self.places.keys() - self.folders
        for place in list(self.folders):
            if is_within(place, *mounts):
                self.folders.remove(place)
                self.volumes.append(Volume(f"{self._where}{place}", place))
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
            path = check_inner_path(node.word(), node)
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
