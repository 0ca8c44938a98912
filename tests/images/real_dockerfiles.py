"""Dockerfiles give the same files and settings as buildah, and real programs work in a RUN."""

import hashlib
import json
import os
import stat
import subprocess
from pathlib import Path

import pytest

from tests.clients.needs import require
from tests.images.bases import base_image, serve_packages
from tests.images.dockerfiles import CASES, write_context
from tests.lab.builds import OPEN, files_of
from tests.lab.callers import Caller
from tests.lab.images import write_layout
from tightbox.netpolicy.task import Recipe
from tightbox.sandboxes.dockerfile.parse import BuildError
from tightbox.system import syscalls

# They hold the time, or numbers that the file system chose.
_UNSTEADY = ("/var/cache/ldconfig/aux-cache", "/var/cache/apt/")
# buildah leaves its mount points behind, and Docker does not.
_MOUNT_POINTS = "/dev /proc /sys /run /etc /etc/hosts /etc/hostname /etc/resolv.conf"


@pytest.fixture(scope="module")
def buildah(scratch):
    require("buildah")
    (home := scratch / "cache" / "buildah").mkdir()
    (home / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    command = ["buildah", "--root", home / "root", "--runroot", home / "run"]
    env = {"HOME": str(home), "TMPDIR": str(home), "PATH": "/usr/sbin:/usr/bin"}
    env |= {"STORAGE_DRIVER": "vfs", "BUILDAH_ISOLATION": "chroot"}
    # Root's buildah keeps notes there whatever it is told. The lab has its own mount namespace.
    syscalls.mount("tmpfs", "/var/lib/containers", "tmpfs", 0, "mode=700")

    def run(verb, *arguments):
        policy = ["--signature-policy", home / "policy.json"] * (verb in ("bud", "from", "pull"))
        words = [*command, verb, *policy, *arguments]
        done = subprocess.run(words, env=env, cwd=home, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    run.home = home
    yield run
    syscalls.detach_mount("/var/lib/containers")


@pytest.fixture(scope="module")
def bases(buildah, tmp_path_factory):
    """Each by its name for tightbox, and for buildah."""
    busybox = write_layout(tmp_path_factory.mktemp("busybox"), Cmd=["sh"])
    names = {"BUSYBOX": busybox, "DEBIAN": base_image()}
    # buildah makes a name of the path, and not every path is a valid one.
    for word, name in names.items():
        (buildah.home / word.lower()).symlink_to(name.split(":")[1])
    pulled = {word: f"oci:{word.lower()}:{name.split(':')[2]}" for word, name in names.items()}
    return {word: (name, buildah("pull", "-q", pulled[word])) for word, name in names.items()}


def _files_in(top):
    found, first_names = {}, {}
    for path in sorted(map(str, top.rglob("*"))):
        status, name, content = os.lstat(path), path.removeprefix(str(top)), ""
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            content = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        if not (stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)):
            first = first_names.setdefault(status.st_ino, name)
            found[name] = (
                stat.filemode(status.st_mode),
                status.st_uid,
                status.st_gid,
                content,
                first,
            )
    return found


def _settings(config):
    own = {name: value for name, value in config["config"].items() if value}
    labels = {k: v for k, v in own.pop("Labels", {}).items() if not k.startswith("io.buildah.")}
    for name in ("Hostname", "Image", "ArgsEscaped"):
        own.pop(name, None)
    return own | {"Env": sorted(own["Env"]), "Labels": labels, "author": config.get("author")}


@pytest.mark.parametrize("name", CASES)
def test_the_result_equals_buildahs(name, builds, buildah, bases, network):
    serve_packages(network)
    case, context = CASES[name], builds.context
    write_context(context)
    (context / ".dockerignore").write_text(case.ignored)

    def filled(text, side):
        text = "\n".join(line.removeprefix(" " * 8) for line in text.split("\n"))
        for word, names in bases.items():
            text = text.replace(word, names[side])
        return text

    recipe = Recipe(args=tuple(case.args.items()), target=case.target)
    image = builds.build(filled(case.text, 0), OPEN, recipe=recipe)

    (theirs := builds.folder / "Containerfile").write_text(filled(case.for_buildah or case.text, 1))
    flags = [f"--build-arg={key}={value}" for key, value in case.args.items()]
    flags += [f"--target={case.target}"] * bool(case.target)
    flags += ["--network=host", "--format=docker", "-f", theirs, "-t", "built"]
    buildah("bud", *flags, context)
    config = json.loads(buildah("inspect", "--type=image", "built"))["Docker"]
    container = buildah("from", "--network=host", "built").split()[-1]
    expected, found = _files_in(Path(buildah("mount", container))), files_of(image)
    buildah("rm", container)
    buildah("rmi", "built")

    differences = {
        path: (found.get(path), expected.get(path))
        for path in found.keys() | expected.keys()
        if found.get(path) != expected.get(path) and not path.startswith(_UNSTEADY)
        if path in found or path not in _MOUNT_POINTS.split()
    }
    assert not differences, "\n".join(map(str, sorted(differences.items())))
    assert _settings(image.config) == _settings(config)


def test_programs_reach_https_and_no_authority_stays(builds, network):
    serve_packages(network)
    image = builds.build(
        f"""
        FROM {base_image("python")}
        RUN sed -i s/http:/https:/ /etc/apt/sources.list \\
            && apt-get update && apt-get install -y curl sudo && update-ca-certificates
        RUN pip install --no-compile iniconfig && curl -fsS https://allowed.test/a > /plain \\
            && tar czf /etc.tgz /etc && env > /env && export -p > /exported
        RUN sudo curl -fsS https://allowed.test/b > /by-sudo && cp -rL /etc/ssl /copied
        """,
        OPEN,
    )
    assert builds.read(image, "/plain") == "hello from allowed.test/a\n"
    assert builds.read(image, "/by-sudo") == "hello from allowed.test/b\n"
    assert [each for each in builds.steps if "again" in each] == builds.steps[-1:]
    files, base = files_of(image), files_of(builds.build(f"FROM {base_image('python')}"))
    assert any(path.endswith("/iniconfig/__init__.py") for path in files)
    bundle = "/certs/ca-certificates.crt"
    assert (
        files[f"/copied{bundle}"][3]
        == files[f"/etc/ssl{bundle}"][3]
        == base[f"/etc/ssl{bundle}"][3]
    )
    for path in ("/env", "/exported"):
        assert "PATH=" in (text := builds.read(image, path))
        assert not any(word in text for word in ("CERT", "JAVA", "APT", "tightbox"))
    own = "ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)"
    fetch = f"import ssl, urllib.request as u; u.urlopen('https://allowed.test', context={own})"
    with pytest.raises(BuildError, match=r"A program refused the proxy's CA for allowed\.test"):
        builds.build(f'FROM {base_image("python")}\nRUN python -c "{fetch}"', OPEN)


def test_apt_su_and_sudo_work_for_an_ordinary_user(network, scratch, lab_authority):
    serve_packages(network)
    person = Caller("ordinary", scratch)
    person.write("ca.pem", lab_authority.certificate_pem)
    steps = "apt-get update && apt-get install -y jq sudo && useradd -m dev"
    steps += " && su dev -c 'jq -n 7' > /n\nUSER dev\nRUN sudo cp /n /m && cp /m ~"
    person.write("Dockerfile", f"FROM {base_image()}\nRUN {steps}\n")
    assert person.shell(f"sandbox: {{build: .}}\n{OPEN}", "cat /home/dev/m").stdout == "7\n"
