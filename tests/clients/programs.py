"""The programs that the suite needs, and the packages that bring them.

Run as a script, it installs what is missing (as root, or with --sudo), or else says how to.
"""

import glob
import os
import shlex
import shutil
import subprocess
import sys

# A sandbox sees only the system's programs, so one in a home folder does not count.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

FOLDER = os.path.abspath(os.path.join(__file__, "../../../.programs"))

# Each gets a folder of its own in FOLDER. For each: its conda-forge packages, and a program there.
_FROM_CONDA_FORGE = {
    # Debian 12 has only Compose 1, which reads files by other rules.
    "compose": (["docker-compose>=5.5,<5.6"], "docker-compose"),
    # Debian's package starts a service.
    "nginx": (["nginx>=1.26"], "nginx"),
    # Each has a list of authorities of its own.
    "conda-clients": (["git", "curl", "openjdk", "firefox"], "firefox"),
}
COMPOSE = f"{FOLDER}/compose/bin/docker-compose"
NGINX = f"{FOLDER}/nginx/sbin/nginx"
# Its programs hold the real path of the place where they were installed.
CONDA_CLIENTS = os.path.realpath(f"{FOLDER}/conda-clients")

# Debian's packages that tests install in a sandbox. They are only downloaded, each into a folder.
_DOWNLOADED = {
    "redis": "redis-server redis-tools libjemalloc2 liblzf1",
    "sudo": "sudo",
    # Installed, it would start a service and add an account. tests/lab/registry.py unpacks it.
    "docker-registry": "docker-registry",
}

# For each: its Debian packages, and a shell command that succeeds if it is there.
_PROGRAMS = {
    "apt": ("apt", "command -v apt-get dpkg-deb"),
    "bubblewrap": ("bubblewrap", "command -v bwrap"),
    "buildah": ("buildah", "command -v buildah"),
    "busybox": ("busybox-static", "ldd /bin/busybox 2>&1 | grep 'not a dynamic'"),
    "ca-certificates": ("ca-certificates", "command -v update-ca-certificates"),
    # Debian 12's plain cargo package is too old for sparse registries.
    "cargo": ("cargo-web", "cargo --version | awk -F. '$2 >= 68 { new = 1 } END { exit !new }'"),
    "cc": ("gcc libc6-dev", "command -v cc && test -e /usr/include/stdio.h"),
    "chromium": ("chromium", "command -v chromium"),
    "curl": ("curl", "command -v curl"),
    "docker": ("docker.io iptables", "command -v dockerd && command -v iptables"),
    "git": ("git", "command -v git"),
    "gpg": ("gpg gpg-agent gpgv", "command -v gpg && command -v gpg-agent && command -v gpgv"),
    "java": ("default-jdk-headless", "command -v java && command -v javac"),
    "libseccomp": ("libseccomp2", "ldconfig -p | grep libseccomp.so.2"),
    "make": ("make", "command -v make"),
    "mmdebstrap": ("mmdebstrap", "command -v mmdebstrap"),
    "newuidmap": ("uidmap", "command -v newuidmap"),
    "node": ("nodejs", "command -v node"),
    "npm": ("npm", "command -v npm"),
    "openssl": ("openssl", "command -v openssl"),
    "python-headers": ("python3-dev", "ls /usr/include/python3*/Python.h"),
    "rsyslog": ("rsyslog rsyslog-gnutls", "command -v rsyslogd && ls /usr/lib/*/rsyslog/*gtls.so"),
    "runsc": ("runsc", "command -v runsc"),
    "skopeo": ("skopeo", "command -v skopeo"),
    "ssh-keygen": ("openssh-client", "command -v ssh-keygen"),
    "tinyproxy": ("tinyproxy-bin", "command -v tinyproxy"),
    "umoci": ("umoci", "command -v umoci"),
    "venv": ("python3 python3-venv", "python3 -c 'import ensurepip'"),
    "wget": ("wget", "command -v wget"),
}


def missing(names):
    return [name for name in names if not _is_present(name)]


def advice(names):
    lines = [f"The tests need {', '.join(names)}."]
    if debian := _from_debian(names):
        lines += ["On Debian 12, run:", f"    {shlex.join(['sudo', *_installation(debian)])}"]
    if conda := [name for name in names if name in _FROM_CONDA_FORGE]:
        lines += ["With micromamba, run:", *(f"    {shlex.join(_creation(n))}" for n in conda)]
    for name in (each for each in names if each in _DOWNLOADED):
        lines += [f"In {FOLDER}/{name}, run:", f"    apt-get download {_DOWNLOADED[name]}"]
    return "\n".join(lines)


def downloaded(name):
    return sorted(glob.glob(f"{glob.escape(FOLDER)}/{name}/*.deb"))


def _download(name):
    os.makedirs(folder := f"{FOLDER}/{name}", exist_ok=True)
    command = ["apt-get", "download", "-qq", *_DOWNLOADED[name].split()]
    subprocess.run(command, cwd=folder, check=False)


def _from_debian(names):
    return [name for name in names if name in _PROGRAMS]


def _creation(name):
    return [
        *("micromamba", "create", "--yes", "--quiet", "--prefix", f"{FOLDER}/{name}"),
        *("--override-channels", "--channel", "conda-forge", *_FROM_CONDA_FORGE[name][0]),
    ]


def _is_present(name):
    if name in _DOWNLOADED:
        return len(downloaded(name)) >= len(_DOWNLOADED[name].split())
    if name in _FROM_CONDA_FORGE:
        return os.access(f"{FOLDER}/{name}/bin/{_FROM_CONDA_FORGE[name][1]}", os.X_OK)
    check = ["/bin/sh", "-c", _PROGRAMS[name][1]]
    done = subprocess.run(
        check, env={"PATH": _SYSTEM_PATH, "HOME": "/"}, capture_output=True, check=False
    )
    return done.returncode == 0


def _installation(names):
    packages = [package for name in names for package in _PROGRAMS[name][0].split()]
    return ["apt-get", "install", "--yes", "--no-install-recommends", *packages]


def _install(names, as_root):
    print(f"Installing what the tests need: {', '.join(names)}.", flush=True)
    unattended = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive"]
    for command in (["apt-get", "update"], _installation(names)):
        subprocess.run([*unattended, *command, "-qq"], stdout=subprocess.DEVNULL, check=False)


def main():
    absent = missing([*_PROGRAMS, *_FROM_CONDA_FORGE, *_DOWNLOADED])
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    debian = _from_debian(absent)
    if debian and shutil.which("apt-get") and (not as_root or "--sudo" in sys.argv):
        _install(debian, as_root)
    for name in absent:
        if name in _DOWNLOADED and shutil.which("apt-get"):
            _download(name)
        if name in _FROM_CONDA_FORGE and shutil.which("micromamba"):
            print(f"Installing {name} from conda-forge.", flush=True)
            subprocess.run(_creation(name), check=False)
    if absent := missing(absent):
        sys.exit(advice(absent))


if __name__ == "__main__":
    main()
