"""Every container is shown a cached copy of this Python, its libraries and tightbox, read-only.

It is started through its own loader, so it needs nothing of the image. Code that runs in a
container can import no library but `DEPENDENCIES`.
"""

import compileall
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tightbox.sandboxes.cache import Entry, cached
from tightbox.sandboxes.errors import SandboxError

INSIDE = "/.sandbox"
FOLDER = "toolkit"
_PRELOAD = b"/etc/ld.so.preload"
PYTHON = (f"{INSIDE}/bin/loader", "--library-path", f"{INSIDE}/lib", f"{INSIDE}/bin/python3")

_PT_DYNAMIC, _DT_RPATH, _DT_RUNPATH = 2, 15, 29

_LAYOUT = 1
_ROOT = Path(__file__).parents[2]
_OWN_PACKAGES = ("audits", "evidence", "netpolicy", "proxy", "sandboxes", "system")
DEPENDENCIES = ("idna", "pyseccomp")
_LEFT_OUT = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.py", "config-*", "*.opt-?.pyc"),
    *("test", "_test*", "idlelib", "*tkinter*", "turtle*", "ensurepip", "lib2to3", "pydoc_data"),
    *("*curses*", "readline*", "_dbm*", "_gdbm*", "nis.*", "venv"),
)
# find_library() would run the image's programs to look for libseccomp.
_START = """\
import ctypes.util, importlib, sys
ctypes.util.find_library = {"seccomp": "libseccomp.so.2"}.get
importlib.import_module(sys.argv[1]).main()
"""


def command_for(module: str) -> list[str]:
    """Runs the module's `main` in a container."""
    return [*PYTHON, "-I", "-S", "-B", "-X", "utf8", "-m", "start", module]


def cached_bundle() -> Entry:
    try:
        return cached("toolkits", _version(), _fill)
    except (OSError, subprocess.SubprocessError) as error:
        raise SandboxError(f"Python could not be copied for containers: {error}") from error


@functools.cache
def _version() -> str:
    files = [Path(sys.executable), *_libraries_in_use(), *_dependencies(), *_own_sources()]
    versions = [(str(path), path.stat().st_ctime_ns) for path in files]
    return hashlib.sha256(ascii((_LAYOUT, versions)).encode()).hexdigest()[:32]


def _own_sources() -> Iterator[Path]:
    yield from (_ROOT / "__init__.py", _ROOT / "version.py")
    for package in _OWN_PACKAGES:
        yield from sorted((_ROOT / package).rglob("*.py"))


def _dependencies() -> Iterator[Path]:
    for name in DEPENDENCIES:
        spec = importlib.util.find_spec(name)
        assert spec
        assert spec.origin
        yield Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def _libraries_in_use() -> list[Path]:
    # Not at the top, since it raises on a host that lacks the library, which `doctor` must report.
    import pyseccomp  # noqa: F401  (loads libseccomp, so that it can be found)

    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    return sorted(map(Path, set(re.findall(r"(/\S*/libseccomp\.so[.0-9]*)\n", maps))))


def _fill(entry: Path) -> None:
    top = entry / FOLDER
    modules = top / sys.platlibdir / f"python{sysconfig.get_python_version()}"
    shutil.copytree(
        sysconfig.get_path("stdlib"), modules, ignore=_LEFT_OUT, ignore_dangling_symlinks=True
    )
    for path in _dependencies():
        if path.is_dir():
            shutil.copytree(path, modules / path.name)
        else:
            shutil.copy2(path, modules)
    for path in _own_sources():
        copy = modules / path.relative_to(_ROOT.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)
    (modules / "start.py").write_text(_START)
    compileall.compile_dir(modules / "tightbox", quiet=2, ddir="tightbox")
    _add_programs(top, sorted(Path(sysconfig.get_path("stdlib")).glob("lib-dynload/*.so")))
    for program in (top / "bin/python3", *top.rglob("*.so*")):
        demote_rpath(program)
    # The caller's umask must not decide whether the container's users can read it.
    for parent, _, names in os.walk(top):
        for path in (Path(parent), *(Path(parent, name) for name in names)):
            path.chmod(0o755)


def _without_preloading(loader: bytes) -> bytes:
    """glibc has no switch for this. An image's library would run in PID 1, before the filter."""
    return loader.replace(_PRELOAD + b"\0", b"/dev/null/".ljust(len(_PRELOAD), b"x") + b"\0")


def demote_rpath(program: Path) -> None:
    """An RPATH outranks the bundle's libraries, and would name a folder of the image's."""
    elf = bytearray(program.read_bytes())
    if not elf.startswith(b"\x7fELF\x02"):
        return
    table, entry_size, entries = struct.unpack_from("=32xQ14xHH", elf)
    for header in range(table, table + entry_size * entries, entry_size):
        kind, start, size = struct.unpack_from("=I4xQ16xQ", elf, header)
        for tag in range(start, start + size, 16) if kind == _PT_DYNAMIC else ():
            if struct.unpack_from("=q", elf, tag) == (_DT_RPATH,):
                struct.pack_into("=q", elf, tag, _DT_RUNPATH)
                program.chmod(0o755)
                program.write_bytes(elf)


def _add_programs(top: Path, extensions: list[Path]) -> None:
    python = Path(sys.executable).resolve()
    left_out = _LEFT_OUT("", [each.name for each in extensions])
    linked = [python, *_libraries_in_use(), *(e for e in extensions if e.name not in left_out)]
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True, check=False).stdout
    if not (loader := re.search(r"^\s+(/\S*/ld[-0-9]\S*) \(0x", listing, re.MULTILINE)):
        raise SandboxError(f"The Docker backend needs a dynamically linked Python, not {python}.")
    for folder in ("bin", "lib"):
        (top / folder).mkdir(exist_ok=True)
    shutil.copyfile(python, top / "bin/python3")
    (top / "bin/loader").write_bytes(_without_preloading(Path(loader[1]).read_bytes()))
    for name, path in set(re.findall(r"(\S+) => (/.+) \(0x", listing)):
        shutil.copyfile(path, top / "lib" / os.path.basename(name))
    for library in _libraries_in_use():
        shutil.copyfile(library, top / "lib/libseccomp.so.2")
