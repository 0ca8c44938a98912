"""Checks a container's mounts, and makes the volumes that a trial's containers share.

The engine is root and follows links, so it cannot be trusted with every mount.
"""

import functools
import os
import posixpath
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tightbox.netpolicy.task import Mount, Task, Volume
from tightbox.sandboxes.docker import runtime_bundle
from tightbox.sandboxes.docker.client import DockerClient, failing_as
from tightbox.sandboxes.docker.images import empty_image
from tightbox.sandboxes.docker.spec import Settings
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import LINK, LISTING, read_listing
from tightbox.system.paths import is_within

_MAX_LINKS = 40


def check_sources(task: Task) -> None:
    """Raises if a workload could redirect a mount, or rewrite a set-id file through one."""
    mounts = task.sandbox.mounts
    for mount in mounts:
        if problem := _problem_with(mount, [e for e in mounts if e.writable and e is not mount]):
            raise SandboxError(f"{task.path}:{mount.line}: {problem}")


def _problem_with(mount: Mount, writable: Sequence[Mount]) -> str | None:
    if os.path.realpath(mount.source) != str(mount.source):
        return f"{mount.source} has become a link. Put it back."
    for other in writable:
        if other.source in mount.source.parents:
            return (
                f"{mount.source} lies in a writable mount, where a workload could swap it for a "
                "link. On Docker, keep the two apart."
            )
        if other.target != (above := posixpath.dirname(mount.target)) and is_within(
            above, other.target
        ):
            return (
                f"a workload could rename {above}, and so get round the mount beneath it. On "
                f"Docker, mount it directly in {other.target}, or elsewhere."
            )
    if mount.writable and (program := _set_id_file(mount.source)):
        return f"{program} is set-id, and a container's root could rewrite it. Clear that bit."
    return None


def _set_id_file(source: Path) -> Path | None:
    beneath = (parent / name for parent, _, names in source.walk() for name in names)
    for path in beneath if source.is_dir() else [source]:
        with suppress(OSError):
            mode = path.lstat().st_mode
            if stat.S_ISREG(mode) and mode & (stat.S_ISUID | stat.S_ISGID):
                return path
    return None


def check_targets(targets: Iterable[str], entries: Sequence[Path]) -> None:
    """No mount or volume may cover PID 1's own files. `entries` hold the image's listings."""
    for target in targets:
        links = _links_of(tuple(entries))
        own, place = (_resolved(each, links) for each in (runtime_bundle.INSIDE, target))
        if is_within(place, own) or own != runtime_bundle.INSIDE or place == "/":
            raise SandboxError(
                f"In this image the mount or volume {target} could cover {runtime_bundle.INSIDE}, "
                "which is tightbox's own. Remove the volume, or the link that leads there."
            )


@functools.lru_cache(maxsize=8)
def _links_of(entries: tuple[Path, ...]) -> Mapping[str, str]:
    items = {path: item for each in entries for path, item in read_listing(each / LISTING).items()}
    return {path: item.content for path, item in items.items() if item.kind == LINK}


def _resolved(path: str, links: Mapping[str, str]) -> str:
    names, here, followed = path.split("/")[::-1], "", 0
    while names:
        name = names.pop()
        if name == "..":
            here = here.rpartition("/")[0]
        elif (destination := links.get(f"{here}/{name}")) is not None:
            if (followed := followed + 1) > _MAX_LINKS:
                raise SandboxError(f"In this image {path} leads through too many links.")
            here = "" if destination.startswith("/") else here
            names += destination.split("/")[::-1]
        elif name not in ("", "."):
            here = f"{here}/{name}"
    return here or "/"


class Volumes:
    """A trial's volumes. Every method but `mounts` blocks.

    The engine keeps a named volume for ever. So each is an anonymous one, which belongs to a
    container that never starts, and goes with it. The reaper removes the newest containers first.
    """

    def __init__(self, engine: DockerClient, names: Iterable[str]) -> None:
        self._engine = engine
        self._sources: dict[str, str] = {}
        self._keeper: str | None = None
        if not (places := {f"/{number}": name for number, name in enumerate(set(names))}):
            return
        mounts = [{"Type": "volume", "Target": place} for place in places]
        host = {"NetworkMode": "none", "Mounts": mounts}
        with failing_as("The services' volumes could not be made"):
            self._keeper = engine.create(
                {"Image": empty_image(engine), "Cmd": ["none"], "HostConfig": host}
            )
            made = engine.api.inspect_container(self._keeper)["Mounts"]
        self._sources = {places[each["Destination"]]: each["Name"] for each in made}

    def mounts(self, volumes: Iterable[Volume]) -> list[Settings]:
        return [
            {
                "Type": "volume",
                "Source": self._sources[each.name],
                "Target": each.target,
                "ReadOnly": not each.writable,
            }
            for each in volumes
        ]

    def remove(self) -> None:
        """Once no other container has them."""
        if self._keeper:
            self._engine.remove(self._keeper)
            self._keeper = None
