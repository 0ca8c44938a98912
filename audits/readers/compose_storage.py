"""The files that a Compose service is given: mounts, volumes, configs, secrets and its build."""

import os
import re
from dataclasses import replace

from tightbox.audits.readers.compose_service import (
    BLAST_RADIUS,
    CREDENTIALS,
    STATE,
    Facts,
    Service,
    is_external,
    is_shared_by_name,
)
from tightbox.audits.verdict import PROPERTIES
from tightbox.audits.workload import Access, Given
from tightbox.sandboxes.compose.merge import REMOTE
from tightbox.sandboxes.compose.reader import Value

_UNREAD = STATE, CREDENTIALS, BLAST_RADIUS
_AS_A_BIND = "Mount a folder of the host instead, whose files can be searched"
_NOT_LASTING = "make it read-only, copy the files into the image, or use tmpfs"
_OUTSIDE = "keep the secret outside, with a proxy or the harness"

_REMOTE_TYPES = re.compile(r"nfs4?|cifs|smb3|ceph|glusterfs|9p|afs|lustre")
_KERNEL_TYPES = {
    "proc": "/proc",
    "devtmpfs": "/dev",
    **dict.fromkeys(("sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "securityfs"), "/sys"),
}
_PLAIN_OPTION = re.compile(
    r"|r?bind|r[ow]|defaults|(no)?(exec|atime|suid)|nodev|relatime|r?private"
    r"|(size|mode|uid|gid|nr_inodes)=\w+%?|(lower|upper|work)dir=[^\\\"]+"
)
_PROPAGATIONS = ("shared", "rshared", "slave", "rslave")


def storage(service: Service) -> Facts:
    for mount in service.project.mounts_of(service.name):
        yield from _mount(service, mount)
    for item in service["volumes_from"].items():
        if item.text().startswith("container:"):
            effect = f"takes the volumes of {item.text()}, which outlive a run"
            remedy = "remove it from volumes_from"
            yield service.grant(Given.VOLUME, item, item.text(), effect, remedy)
            yield service.unknown(item, PROPERTIES, "another container's mounts", _AS_A_BIND)
    for watch in service["develop"]["watch"].items():
        if watch["action"].text().startswith("sync"):
            source, target = watch["path"].text(), watch["target"].text()
            yield service.tree("fixture", source, target, Access.COPY, watch)
    yield from _configs_and_secrets(service)
    yield from _other_images(service)
    yield from _build(service, service["build"])


def _mount(service: Service, mount: Value) -> Facts:
    kind, source = mount["type"].text(), mount["source"].text()
    access = Access.READ_ONLY if mount["read_only"].flag() else Access.WRITABLE
    if kind == "bind":
        yield service.tree("mount", source, mount["target"].text(), access, mount)
        options = (mount["bind"]["propagation"].text(), *mount["options"].text().split(","))
        if any(each in _PROPAGATIONS for each in options):
            what = "a mount that will also show what the host mounts there later"
            yield service.unknown(mount, _UNREAD, what, "Remove its propagation")
        yield from service.unknown_unless(
            mount["bind"]["recursive"], "enabled|disabled|readonly", [STATE]
        )
    elif kind == "volume" and source:
        yield from _volume(service, mount, service.project.root["volumes"][source], access)
    elif kind not in ("volume", "tmpfs"):
        yield service.unknown(mount, _UNREAD, f"a mount of type {kind}", _AS_A_BIND)


def _volume(service: Service, mount: Value, volume: Value, access: Access) -> Facts:
    name, target = mount["source"].text(), mount["target"].text()
    if is_external(volume) or volume["driver"].text() not in ("", "local"):
        maker = "is made elsewhere" if is_external(volume) else "a plug-in keeps"
        effect = f"mounts {name}, which {maker}, and which outlives a run"
        yield service.grant(Given.VOLUME, mount, target, effect, "use tmpfs, or remove the mount")
        yield service.unknown(volume, PROPERTIES, f"the volume {name}, which {maker}", _AS_A_BIND)
        return
    if is_shared_by_name(volume):
        what = f"the volume {name}, whose fixed name other projects can use"
        yield service.unknown(volume["name"], (STATE, CREDENTIALS), what, "Remove the name")
    yield from service.unknown_unless(volume["driver_opts"], "type|device|o|size", PROPERTIES)
    if volume["driver_opts"].entries().keys() - {"size"}:
        yield from _mounted_by_the_engine(service, mount, volume["driver_opts"], access)
    elif access is Access.WRITABLE:
        effect = f"can write to {name}, which outlives a run"
        yield service.grant(Given.VOLUME, mount, target, effect, _NOT_LASTING)


def _mounted_by_the_engine(service: Service, mount: Value, asked: Value, access: Access) -> Facts:
    """The local driver hands `type`, `device` and `o` to mount(2), as root on the host."""
    name, target = mount["source"].text(), mount["target"].text()
    kind, device, options = asked["type"].text(), asked["device"].text(), asked["o"].text()
    flags = options.split(",")
    if [each for each in flags if each in ("ro", "rw")][-1:] == ["ro"]:
        access = Access.READ_ONLY
    if "bind" in flags or "rbind" in flags:
        yield service.tree("mount", device, target, access, mount)
    elif kind == "overlay":
        for key, _, folders in (each.partition("=") for each in flags):
            if key in ("lowerdir", "upperdir"):
                own = access if key == "upperdir" else Access.READ_ONLY
                for folder in folders.split(":") if key == "lowerdir" else [folders]:
                    yield service.tree("mount", folder or "/", target, own, mount)
    elif kind in _KERNEL_TYPES:
        yield service.tree("mount", _KERNEL_TYPES[kind], target, access, mount)
    elif _REMOTE_TYPES.fullmatch(kind):
        effect = f"mounts {name} from another machine, by {kind}"
        for given in (Given.RELAY, Given.VOLUME):
            yield service.grant(given, mount, target, effect, "copy the files into the image")
        yield service.unknown(asked, _UNREAD, f"the files of {name}", _AS_A_BIND)
        return
    elif kind != "tmpfs":
        if device.startswith("/dev/"):
            yield service.tree("mount", device, target, access, mount)
        yield service.unknown(asked, PROPERTIES, f"the file system of {name}", _AS_A_BIND)
        return
    if not all(map(_PLAIN_OPTION.fullmatch, flags)):
        yield service.unknown(asked["o"], _UNREAD, f"a mount option for {name}", "Remove it")


def _configs_and_secrets(service: Service) -> Facts:
    for item in service["secrets"].items():
        name = item["source"].text()
        yield service.grant(Given.SECRET, item, name, f"is given the secret {name}", _OUTSIDE)
    for section, folder in (("configs", ""), ("secrets", "/run/secrets")):
        for item in service[section].items():
            name = item["source"].text()
            declared = service.project.root[section][name]
            # Either is a bind. The waiver of a secret accepts its file, but not a whole folder.
            source = declared["file"].text()
            if source and (section == "configs" or not os.path.isfile(source)):
                target = item["target"].text() or f"{folder}/{name}"
                yield service.tree("mount", source, target, Access.READ_ONLY, item)
    for item in service["configs"].items():
        config = service.project.root["configs"][item["source"].text()]
        yield service.text("service", "configs", config["content"])
        if named := config["environment"]:
            text = service.project.variables.get(named.text())
            taken = replace(named, data=text, variables=(named.text(),))
            yield service.text("service", "configs", taken)
        if is_external(config) or config["template_driver"]:
            what = "a config that the engine fills in"
            yield service.unknown(config, [CREDENTIALS], what, "Give it as a file")
    if spec := service["credential_spec"]:
        effect = "is given a managed service account"
        yield service.grant(Given.SECRET, spec, spec.key, effect, "remove credential_spec")


def _other_images(service: Service) -> Facts:
    """A `pre_start` hook runs in a container of its own, with the service's volumes."""
    is_writable = (not each["read_only"].flag() for each in service.project.mounts_of(service.name))
    if any(is_writable):
        for hook in service["pre_start"].items():
            if hook["image"].text() not in ("", service["image"].text()):
                what = "a hook that can fill its volumes from another image"
                way_out = "Run the hook in the service's own image"
                yield service.unknown(hook["image"], (STATE, CREDENTIALS), what, way_out)


def _build(service: Service, build: Value) -> Facts:
    """What a build leaves in the image is found there, when the image is searched."""
    for context in (build["context"], *build["additional_contexts"].entries().values()):
        if context and not REMOTE.match(context.text()):
            yield service.tree("source", context.text(), "/", Access.COPY, context)
    for name, value in build["args"].entries().items():
        yield service.text("env", name, value)
    if inline := build["dockerfile_inline"]:
        yield service.text("service", inline.key, inline)
    for item in build["secrets"].items():
        name = item["source"].text()
        effect = f"is built with the secret {name}, which a step can leave in the image"
        yield service.grant(Given.SECRET, item, f"build:{name}", effect, "build the image apart")
    if ssh := build["ssh"]:
        effect = "is built with your SSH keys"
        yield service.grant(Given.SECRET, ssh, "build:ssh", effect, "build the image apart")
    insecure = [each for each in build["entitlements"].items() if each.text() != "network.host"]
    for value in (*insecure, *[build["privileged"]] * build["privileged"].flag()):
        effect, remedy = "is built with privileges on the host", f"remove {value.key} from build"
        yield service.grant(Given.PRIVILEGE, value, f"build:{value.key}", effect, remedy)
