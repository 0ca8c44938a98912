"""What a build's step has in its root beside the image. All of it is mounted, and none is kept."""

import os
from dataclasses import dataclass

from tightbox.sandboxes.layers.overlay import Area
from tightbox.sandboxes.native import stage
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.system import syscalls

OWN_FOLDER = "/dev/.tightbox"
"""As long as /etc/ssl/certs, so that one can replace the other in a binary file."""


@dataclass(frozen=True, slots=True)
class StepMount:
    """A throw-away overlay."""

    target: str
    layers: tuple[str, ...]
    """Cached folders, the lowest first."""
    path: str
    """What is shown of them. It passes no link."""
    is_writable: bool
    top: tuple[int, int, int]
    """The mode, user and group of the overlay's own folder."""

    def area(self, number: int) -> Area:
        lowers = [f"mount-{number}-{each}" for each in reversed(range(len(self.layers)))]
        return Area("", f"upper/mount-{number}", lowers or ["empty"])


@dataclass(frozen=True)
class StepSpec(SandboxSpec):
    """Its root is one overlay of the image's layers, with no workspace and no defaults."""

    mounts: tuple[StepMount, ...] = ()
    bundles: tuple[str, ...] = ()
    """Files of the image to which `authority_pem` is added, if they are there."""
    authority_pem: str = ""
    preloaded: object = None
    """Unpickling it loads the code that a command needs, while PID 1 can still import."""

    @property
    def lowers(self) -> dict[str, str]:
        mounted = {
            f"mount-{number}-{place}": folder
            for number, mount in enumerate(self.mounts)
            for place, folder in enumerate(mount.layers)
        }
        return mounted | super().lowers


def open_mounts(spec: StepSpec) -> list[tuple[str, int]]:
    """Runs on the stage. Returns each target, with what is to be attached there."""
    os.makedirs(f"own{OWN_FOLDER}")
    for file in spec.files:
        os.makedirs(os.path.dirname(path := f"own{file.path}"), exist_ok=True)
        with open(path, "xb") as output:
            output.write(os.fsencode(file.content))
        os.chmod(path, file.mode)
    others = (each.path for each in spec.files if not each.path.startswith(OWN_FOLDER))
    own = stage.plain_view(spec, "own")
    trees = [(path, _open(own + path, path != OWN_FOLDER)) for path in (OWN_FOLDER, *others)]
    for number, mount in enumerate(spec.mounts):
        _, upper, lowers, _ = mount.area(number)
        work, merged = f"work/mount-{number}", f"mount-{number}"
        for folder in (upper, work, merged):
            os.mkdir(folder)
        if not spec.identity.is_sole_user:
            os.chown(upper, *mount.top[1:])
        os.chmod(upper, mount.top[0])
        options = f"lowerdir={':'.join(lowers)},upperdir={upper},workdir={work}"
        stage.mount_overlay(spec, merged, options, syscalls.MS_NODEV)
        trees.append((mount.target, _open(merged + mount.path, mount.is_writable)))
    return sorted(trees, key=lambda each: each[0])


def _open(path: str, is_writable: bool) -> int:
    tree = syscalls.open_tree(path)
    if not is_writable:
        syscalls.mount_setattr(tree, path, syscalls.MOUNT_ATTR_RDONLY)
    return tree


def attach_mounts(spec: StepSpec, trees: list[tuple[str, int]]) -> None:
    """Runs in the new root, where a link can only lead to somewhere inside."""
    for path in filter(os.path.isfile, set(map(os.path.realpath, spec.bundles))):
        with open(path, "r+b") as file:
            content = file.read()
            file.seek(0)
            file.write(spec.authority_pem.encode() + content)
    for folder in spec.folders:
        os.makedirs(os.path.realpath(folder), exist_ok=True)
    for written, tree in trees:
        is_folder, target = os.path.isdir(tree), os.path.realpath(written)
        os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
        if not os.path.exists(target):
            os.close(os.open(target, os.O_CREAT | os.O_WRONLY, 0o644))
        syscalls.move_mount(tree, target)
