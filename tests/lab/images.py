"""Small images, written as OCI layouts and as `docker save` archives.

name = write_layout(tmp_path / "image", [busybox(), layer({"app/a.txt": "a"})], User="agent")
boxes.new(f"sandbox: {{image: '{name}'}}")
"""

import functools
import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from tightbox.sandboxes.images.archive import zstd

MEDIA = "application/vnd.oci.image"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_PACKERS = {
    None: bytes,
    "gzip": functools.partial(gzip.compress, compresslevel=1, mtime=0),
    "zstd": zstd.compress,
}


@dataclass
class Member:
    """What a plain value cannot say. `fields` are TarInfo's, such as mode, uid and gid."""

    content: str | bytes = b""
    fields: dict = field(default_factory=dict)


def file(content=b"", **fields):
    return Member(content, fields)


def folder(**fields):
    return Member(fields={"type": tarfile.DIRTYPE, "mode": 0o755, **fields})


def symlink(target, **fields):
    return Member(fields={"type": tarfile.SYMTYPE, "linkname": target, "mode": 0o777, **fields})


def hard_link(original, **fields):
    return Member(fields={"type": tarfile.LNKTYPE, "linkname": original, **fields})


def layer(members):
    """A plain tar file. Each path maps to text, bytes or a `Member`. A script is executable."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for path, value in members.items():
            member = value if isinstance(value, Member) else Member(value)
            content = member.content.encode() if isinstance(member.content, str) else member.content
            info = tarfile.TarInfo(path)
            info.size, info.mode = len(content), 0o755 if content.startswith(b"#!") else 0o644
            for name, each in member.fields.items():
                setattr(info, name, each)
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


@functools.cache
def busybox():
    """A base layer with the accounts root and agent (1000), and no Python."""
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    accounts = "root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n"
    return layer(
        {name: folder() for name in ("bin", "etc", "home", "usr", "usr/bin", "var")}
        | {f"bin/{name}": symlink("busybox") for name in applets}
        | {
            "bin/busybox": file(Path("/bin/busybox").read_bytes(), mode=0o755),
            "usr/bin/env": symlink("/bin/busybox"),
            "etc/passwd": accounts,
            "etc/group": "root:x:0:\nagent:x:1000:\n",
            "home/agent": folder(uid=1000, gid=1000),
            "root": folder(mode=0o700),
            "tmp": folder(mode=0o1777),
        }
    )


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob_file(layout, name):
    return Path(layout, "blobs", *name.split(":"))


def add_blob(layout, kind, data):
    """Returns its descriptor. `data` may be a JSON document."""
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    (path := blob_file(layout, name := digest(data))).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return {"mediaType": f"{MEDIA}.{kind}", "digest": name, "size": len(data)}


def configuration(layers, architecture=ARCHITECTURE, **settings):
    return {
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": [PATH], **settings},
        "rootfs": {"type": "layers", "diff_ids": list(map(digest, layers))},
        "history": [{"created_by": "tests"} for _ in layers],
    }


def add_manifest(layout, layers, compression=None, **settings):
    """Writes an image's blobs, and returns its manifest's descriptor."""
    kind = f"layer.v1.tar+{compression}" if compression else "layer.v1.tar"
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA}.manifest.v1+json",
        "config": add_blob(layout, "config.v1+json", configuration(layers, **settings)),
        "layers": [add_blob(layout, kind, _PACKERS[compression](each)) for each in layers],
    }
    return add_blob(layout, "manifest.v1+json", manifest)


def add_index(layout, descriptors):
    index = {"schemaVersion": 2, "mediaType": f"{MEDIA}.index.v1+json", "manifests": descriptors}
    return add_blob(layout, "index.v1+json", index)


def add_tag(layout, descriptor, tag="latest"):
    """Returns the image's name. The layout keeps its other tags."""
    index, named = Path(layout, "index.json"), {"org.opencontainers.image.ref.name": tag}
    listed = json.loads(index.read_text())["manifests"] if index.exists() else []
    listed = [each for each in listed if each.get("annotations") != named]
    listed.append(descriptor | {"annotations": named})
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": listed}))
    Path(layout, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{layout}:{tag}"


def write_layout(layout, layers=None, *, tag="latest", compression=None, **settings):
    """Returns its name for `sandbox.image`. `settings` are Env, User, WorkingDir and the like."""
    layers = [busybox()] if layers is None else layers
    return add_tag(layout, add_manifest(layout, layers, compression, **settings), tag)


def write_archive(path, layers=None, *, tag="example.test/app:1", **settings):
    """As `docker save` wrote it before version 25. Returns its name for `sandbox.image`."""
    layers = [busybox()] if layers is None else layers
    config = json.dumps(configuration(layers, **settings)).encode()
    files = {f"{number}/layer.tar": each for number, each in enumerate(layers)}
    listed = {"Config": f"{digest(config)[7:]}.json", "RepoTags": [tag], "Layers": list(files)}
    files |= {listed["Config"]: config, "manifest.json": json.dumps([listed])}
    Path(path).write_bytes(layer(files))
    return f"docker-archive:{path}"
