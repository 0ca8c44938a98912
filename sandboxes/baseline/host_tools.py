"""Finds what a sandbox must be shown of the host for the programs in `sandbox.tools` to run.

A program is followed as the kernel would follow it, through links and interpreters. Each file on
the way brings the installation that it belongs to, but never a folder that unrelated things share.
Nothing is run except a version manager's `which`.
"""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tightbox.netpolicy.errors import printable, shortened
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.etc import SYSTEM_PATH
from tightbox.sandboxes.errors import SandboxError
from tightbox.system.layout import KERNEL_FOLDERS, WORKSPACE

_MAX_LINKS = 40  # The kernel's own limit.
_HEAD_BYTES = 8192

# Where a shebang would be too long or hold a space, pip and uv write a line that both sh and
# Python can read. It may name the interpreter from the script's own folder.
_EXEC_TRICK = re.compile(r"""^(?:'''exec'|"exec") (.*?) +"\$0" """, re.MULTILINE)
_BESIDE_SCRIPT = re.compile(r"""\)"?/['"]?([^'"]+)['"]*$""")

WHICH_TIMEOUT = 10.0
_MAX_INTERPRETERS = 8

_SYSTEM = re.compile(r"/(usr|s?bin|lib(32|64|x32|exec)?|etc/alternatives)(/|$)")
_IN_ANY_ROOTFS = ("sh", "bash", "dash", "env")
# Settings, which may hold registry tokens, are in etc or at the top: npmrc, pip.conf, .condarc.
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
# By an interpreter's name: what marks its prefix, and what it needs of a prefix that is shared.
_RUNTIMES = {
    r"node(js)?": ("include/node", "lib/node_modules/npm", "lib/libnode.*"),
    r"(python|pypy)[0-9.]*[a-z]?": ("lib*/python[23]*", "lib*/pypy[23]*", "lib*/libpy*.so*"),
    r"ruby[0-9.]*": ("lib/ruby", "lib/libruby*"),
}
_SHARED_IN_HOME = ("", ".local", ".local/share", ".cargo", ".config", ".cache", "go")
_SHARED_ELSEWHERE = ("/opt", "/srv", "/tmp", "/var", "/home/linuxbrew/.linuxbrew")

_SHIM = re.compile(r'^exec "?([^"\n]*env)"? exec "\$program"', re.MULTILINE)
_PNPM_LAUNCHER = re.compile(r'^ *exec node +"\$basedir/([^"]+)" "\$@"', re.MULTILINE)


class _Unusable(Exception):
    """The cause and the remedy, as the rest of a sentence about the tool."""


@dataclass(frozen=True, slots=True)
class HostTools:
    shown: tuple[Path, ...] = ()  # Real files and folders, to bind read-only at their own paths.
    links: tuple[tuple[str, str], ...] = ()  # Each link to make inside, and its destination.
    path: tuple[str, ...] = ()  # Folders to put first on PATH.
    fingerprint: str = ""  # Changes when a tool or its runtime is replaced.


def find_tools(task: Task, environment: Mapping[str, str]) -> HostTools:
    """`environment` is the caller's."""
    if not task.sandbox.tools:
        return HostTools()
    search = _Search(task, environment)
    for tool in task.sandbox.tools:
        try:
            search.add_by_name(tool.name, depth=0)
        except (_Unusable, OSError) as error:
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"needs {error.filename}: {error.strerror}. Reinstall it."
            place = f"{task.path}:{tool.line}"
            raise SandboxError(printable(f'{place}: the tool "{tool.name}" {cause}')) from None
    return search.host_tools()


class _Search:
    def __init__(self, task: Task, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._workspace = task.sandbox.workdir or WORKSPACE
        self._has_rootfs = task.sandbox.rootfs is not None
        self._grader = task.grader.source if task.grader else None
        self._home = Path(os.path.realpath(environment.get("HOME") or os.path.expanduser("~")))
        self._shared = [Path(os.path.realpath(self._home / name)) for name in _SHARED_IN_HOME]
        self._shared += map(Path, _SHARED_ELSEWHERE)
        entries = environment.get("PATH", os.defpath).split(":")
        folders = [self._home / e[2:] if e.startswith("~/") else Path(e) for e in entries]
        # A relative entry would take programs from whatever repository the caller stands in.
        self._callers_path = [folder for folder in folders if folder.is_absolute()]
        self._shown: set[Path] = set()
        self._links: dict[Path, str] = {}
        self._found: dict[str, tuple[int, Path]] = {}  # By name: the rank on PATH, and the folder.
        self._versions: set[str] = set()

    def host_tools(self) -> HostTools:
        shown = sorted(path for path in self._shown if self._shown.isdisjoint(path.parents))
        links = sorted(
            (str(link), destination)
            for link, destination in self._links.items()
            if self._shown.isdisjoint(link.parents)
        )
        system_path = SYSTEM_PATH.split(":")
        added = {folder for _, folder in self._found.values() if str(folder) not in system_path}
        # In the caller's order, and with a system folder only where it would be overshadowed.
        path = dict.fromkeys(
            str(folder)
            for name, (_, folder) in sorted(self._found.items(), key=lambda item: item[1])
            if folder in added or any(os.path.lexists(other / name) for other in added)
        )
        content = ascii((list(map(str, shown)), links, list(path), sorted(self._versions)))
        fingerprint = hashlib.sha256(content.encode()).hexdigest()
        return HostTools(tuple(shown), tuple(links), tuple(path), fingerprint)

    def add_by_name(self, name: str, depth: int, beside: Path | None = None) -> None:
        folders = [*self._callers_path, *([beside] if beside else [])]
        program = next((folder / name for folder in folders if _is_program(folder / name)), None)
        if program is None:
            wanted = f"needs {name}, which is" if depth else "is"
            raise _Unusable(f"{wanted} not on PATH. Install it, or add its folder to PATH.")
        rank = folders.index(program.parent)
        program = self._behind_shim(program)
        if ".." in program.parts:
            program = program.parent.resolve() / program.name
        if self._has_rootfs and _is_system(program):
            # The host's link, such as one in /usr/local/bin, will not be there.
            hops = walk(program)[1]
            program = next((p for p in hops if p.name == name and not _is_system(p)), program)
        self._found[name] = rank, program.parent
        self._add_program(program, depth)

    def _add_program(self, program: Path, depth: int) -> None:
        if depth > _MAX_INTERPRETERS:
            raise _Unusable(f"has interpreters that lead back to {program}. Reinstall it.")
        hops = self._follow(program)
        real = hops[-1]
        self._note_version(real)
        if self._has_rootfs and (_is_system(real) or _is_system(program)):
            raise _Unusable(
                f"needs the host's {program}, which sandbox.rootfs replaces. Install the tool in "
                "the rootfs or in setup, and remove it from sandbox.tools."
            )
        if not _is_system(real):
            self._show(real)
            self._add_package(real)
            self._add_runtime(real)
        for hop in hops:
            if not _is_system(hop) and (hop.parent.parent / "pyvenv.cfg").is_file():
                self._add_virtual_environment(hop.parent.parent, depth)
        self._add_interpreter(real, depth)

    def _add_interpreter(self, script: Path, depth: int) -> None:
        head = _head_of(script)
        if not (interpreter := _interpreter_in(head, script)):
            return
        self._refuse_user_site(script, head)
        is_name = "/" not in interpreter
        if is_name and _is_system(script) and shutil.which(interpreter, path=SYSTEM_PATH):
            return
        if launched := _PNPM_LAUNCHER.search(head):
            self._add_program(script.parent / launched[1], depth + 1)
        elif is_name:
            if interpreter not in _IN_ANY_ROOTFS:
                self.add_by_name(interpreter, depth + 1, beside=script.parent)
        elif not (_is_system(path := Path(interpreter)) and path.name in _IN_ANY_ROOTFS):
            if (program := self._behind_shim(path)) != path:
                self._links[self._follow(path)[-1]] = str(program)
            self._add_program(program, depth + 1)

    def _add_virtual_environment(self, prefix: Path, depth: int) -> None:
        settings = prefix / "pyvenv.cfg"
        if settings in self._shown:
            return
        if self._is_shared(prefix):
            raise _Unusable(
                f"has all of {prefix} as its virtual environment. Give it one of its own."
            )
        self._add_prefix(prefix)
        self._note_version(settings)
        self._add_program(prefix / "bin/python", depth + 1)
        # An environment made with --copies is tied to its base by this line alone.
        if home := re.search(r"^home *= *(/.*?)\s*$", _head_of(settings), re.MULTILINE):
            version = [path.name for path in prefix.glob("lib/py*")]
            bases = (Path(home[1], name) for name in (*version, "python3", "python"))
            if base := next(filter(_is_program, bases), None):
                self._add_program(base, depth + 1)

    def _add_runtime(self, program: Path) -> None:
        if program.parent.name != "bin":
            return
        prefix = program.parent.parent
        marks = [
            mark
            for names, patterns in _RUNTIMES.items()
            if re.fullmatch(names, program.name)
            for pattern in patterns
            for mark in prefix.glob(pattern)
        ]
        if self._is_shared(prefix):
            for mark in marks:
                self._show(mark)
        elif marks or (prefix / "conda-meta").is_dir():
            self._add_prefix(prefix)

    def _add_prefix(self, prefix: Path) -> None:
        for part in _PREFIX_PARTS:
            if (prefix / part).exists():
                self._show(prefix / part)
        self._versions.update(map(str, prefix.glob("lib/*/site-packages/*.dist-info")))

    def _add_package(self, script: Path) -> None:
        """The npm package that holds a script, with its dependencies."""
        stores = [folder for folder in script.parents if folder.name in ("node_modules", ".pnpm")]
        if not stores:
            self._add_linked_package(script)
            return
        modules = stores[-1]
        names = script.relative_to(modules).parts
        package = modules.joinpath(*names[: 2 if names[0].startswith("@") else 1])
        self._note_version(package / "package.json")
        # A global install nests each package's dependencies in it. Any other may hoist them.
        is_nested = (modules.parent.name, modules.name) == ("lib", "node_modules") and not any(
            (modules / name).exists() and not (package / "node_modules" / name).exists()
            for name in _dependencies_of(package)
        )
        self._show(package if is_nested else modules)

    def _add_linked_package(self, script: Path) -> None:
        """`npm link` leads into a working copy, whose dot files are history and secrets."""
        for link in [link for link in self._links if "node_modules" in link.parts[-3:-1]]:
            package = link.resolve()
            if script.is_relative_to(package) and not self._is_shared(package):
                for entry in package.iterdir():
                    if not (entry.name.startswith(".") or entry.is_symlink()):
                        self._show(entry)

    def _refuse_user_site(self, script: Path, head: str) -> None:
        local = self._home / ".local"
        if script.parent != local / "bin":
            return
        for module in re.findall(r"^from (\w+)", head, re.MULTILINE):
            if any(local.glob(f"lib/python*/site-packages/{module}*")):
                raise _Unusable(
                    "was installed with pip --user, among the packages of other programs. "
                    "Install it with pipx or uv tool."
                )

    def _behind_shim(self, program: Path) -> Path:
        if program.parent.name != "shims":
            return program
        remedy = "Put the folder of the real program first on PATH."
        if not (shim := _SHIM.search(_head_of(program))):
            raise _Unusable(f"leads to {program}, a shim that cannot be followed. {remedy}")
        answer = _ask([shim[1], "which", program.name], self._environment)
        real = Path(answer)
        if not (real.is_absolute() and _is_program(real)) or real.parent.name == "shims":
            raise _Unusable(
                f"leads to the shim {program}, and {Path(shim[1]).name} names no program for it "
                f"({shortened(answer)}). Select a version that has it."
            )
        return real

    def _follow(self, path: Path) -> list[Path]:
        links, hops = walk(path)
        self._links.update((link, to) for link, to in links.items() if not _is_system(link))
        return hops

    def _show(self, path: Path) -> None:
        real = self._follow(path)[-1]
        if _is_system(real) or not (real.is_dir() or real.is_file()):
            return
        if self._is_shared(real) or (real.name in _PREFIX_PARTS and self._is_shared(real.parent)):
            raise _Unusable(
                f"needs all of {real}, which holds other things too. Give it a folder of its own."
            )
        own = self._workspace, *KERNEL_FOLDERS
        if taken := next((top for top in own if real.is_relative_to(top)), None):
            raise _Unusable(f"needs {real}, but a sandbox has its own {taken}. Move the tool.")
        if self._grader and (real.is_relative_to(self._grader) or real in self._grader.parents):
            raise _Unusable(
                f"needs {real}, which would show the agent files of grader.source. "
                "Keep the two in separate folders."
            )
        self._shown.add(real)

    def _is_shared(self, folder: Path) -> bool:
        return any(shared.is_relative_to(folder) for shared in self._shared)

    def _note_version(self, file: Path) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = file.stat()
            # npm gives every file one modification time, and nobody can set the change time.
            self._versions.add(f"{file} {status.st_ino} {status.st_size} {status.st_ctime_ns}")


def walk(path: Path) -> tuple[dict[Path, str], list[Path]]:
    """Every link on the way, and each name that the file has in turn. The last is the real one."""
    links: dict[Path, str] = {}
    hops: list[Path] = []
    here, pending, followed = Path("/"), list(reversed(path.parts)), 0
    while pending:
        name = pending.pop()
        step = here.parent if name == ".." else here / name
        if not pending:
            hops.append(step)
        if not step.is_symlink():
            step.stat()
            here = step
            continue
        if (followed := followed + 1) > _MAX_LINKS:
            raise _Unusable(f"leads to a loop of links at {step}. Reinstall it.")
        destination = os.readlink(step)
        # A folder that the link only passes through, as in a/../b, will not be there inside.
        detours = ".." in Path(destination).parts and os.path.normpath(destination) != destination
        links[step] = os.path.realpath(step) if detours else destination
        pending += reversed(Path(destination).parts or ["."])
    return links, hops


def _interpreter_in(head: str, script: Path) -> str | None:
    """A path, or a name that `env` looks up."""
    words = head.partition("\n")[0][2:].split() if head.startswith("#!") else []
    if not words:
        return None
    if Path(words[0]).name == "env":
        return next(_operands_of_env(words[1:]), None)
    if trick := _EXEC_TRICK.search(head):
        if beside := _BESIDE_SCRIPT.search(trick[1]):
            return str(script.parent / beside[1])
        with contextlib.suppress(ValueError, IndexError):
            return shlex.split(trick[1])[0]
    return words[0]


def _operands_of_env(words: list[str]) -> Iterator[str]:
    remaining = iter(words)
    for word in remaining:
        word = re.sub(r"^(-[iv]*S|--split-string=)", "", word).strip("'\"")
        if word in ("-u", "--unset", "-C", "--chdir"):
            next(remaining, None)
        elif word and not word.startswith("-") and "=" not in word:
            yield word


def _dependencies_of(package: Path) -> list[str]:
    try:
        manifest = json.loads((package / "package.json").read_bytes())
        kinds = ("dependencies", "optionalDependencies", "peerDependencies")
        return [str(name) for kind in kinds for name in manifest.get(kind) or ()]
    except (OSError, ValueError, AttributeError, TypeError):
        return []


def _head_of(file: Path) -> str:
    # A binary may be executable without being readable.
    with contextlib.suppress(PermissionError):
        if file.is_file():
            with file.open("rb") as stream:
                return os.fsdecode(stream.read(_HEAD_BYTES))
    return ""


def _is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _ask(command: list[str], environment: Mapping[str, str]) -> str:
    """The line that a command answers with, or else its complaint."""
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            answer, complaint = process.communicate(timeout=WHICH_TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"no answer in {WHICH_TIMEOUT:g} s"
    text = complaint if process.returncode else answer
    return os.fsdecode(text).strip().partition("\n")[0] or "no answer"


def _is_system(path: Path) -> bool:
    return bool(_SYSTEM.match(str(path)))
