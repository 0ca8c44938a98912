"""Works out the stages that a build needs: their bases, their steps and their settings.

No instruction depends on what a step did, so all that can be refused is refused here, before any
step runs.
"""

import copy
import csv
import platform
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tightbox.netpolicy.task import Recipe
from tightbox.sandboxes.baseline.etc import SYSTEM_PATH
from tightbox.sandboxes.dockerfile.parse import BuildError, Instruction, at, parse
from tightbox.sandboxes.dockerfile.steps import Copy, Download, Inline, Mount, Run, Stage
from tightbox.sandboxes.dockerfile.words import Refused, expand, raw_words
from tightbox.sandboxes.images.image import MAX_LAYERS, StoredImage

_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_PLATFORM = {"PLATFORM": f"linux/{_ARCHITECTURE}", "OS": "linux", "ARCH": _ARCHITECTURE}
_PREDEFINED = {
    side + name: value
    for side in ("BUILD", "TARGET")
    for name, value in (_PLATFORM | {"VARIANT": ""}).items()
}
_FLAGS = {
    "FROM": "platform",
    "RUN": "mount network security",
    "COPY": "from chown chmod link parents exclude",
    "ADD": "chown chmod link exclude checksum unpack",
    "HEALTHCHECK": "interval timeout start-period start-interval retries",
}
_MOUNT_OPTIONS = {
    "bind": "source from rw ro",
    "cache": "source from rw ro id sharing mode uid gid",
    "tmpfs": "rw ro size",
}
_ALIASES = {"dst": "target", "destination": "target", "src": "source"}
_ALIASES |= {"readwrite": "rw", "readonly": "ro"}
_MODE = re.compile(r"0*[0-7]{1,4}|[ugoa]*[-+=][rwxXst]*(?:,[ugoa]*[-+=][rwxXst]*)*")
_GIT = re.compile(r"git@|git://|ssh://|https?://[^#]*\.git(?:#|$)")
_PORTS = re.compile(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp))?")
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 6 * 10**10, "h": 36 * 10**11}
_DURATION = re.compile(rf"(\d{{1,12}}(?:\.\d+)?)({'|'.join(_NANOSECONDS)})")


class Plan:
    """`stages` are those that `result` needs. `find_base` is asked for each image they name."""

    def __init__(
        self, text: str, file: str, recipe: Recipe, find_base: Callable[[str], StoredImage]
    ) -> None:
        self.given, self.globals = dict(recipe.args), dict(_PREDEFINED)
        self.stages: list[Stage] = []
        self.bases: dict[str, StoredImage] = {}
        self._find_base = find_base
        self._written: list[list[Instruction]] = []
        self._names: dict[str, int] = {}
        self._planned: dict[int, Stage | None] = {}
        for each in parse(text, file):
            with at(each.place):
                self._take(each)
        if not self._written:
            raise BuildError(f"{file}: It has no FROM.")
        if recipe.target and recipe.target.lower() not in self._names:
            raise BuildError(f"{file}: It has no stage named {recipe.target!r}.")
        self.result = self._stage(self._names.get((recipe.target or "").lower(), -1))

    def stage_named(self, name: str, among: int | None = None) -> Stage:
        """A stage, by its name or number, or else an image. FROM sees only the first `among`."""
        number = self._names.get(name.lower())
        if name.isdecimal() and among is None and (number := int(name)) >= len(self._written):
            raise Refused(f"There is no stage {name}.")
        if number is not None and (among is None or number < among):
            return self._stage(number)
        if name == "scratch":
            return Stage((), {"architecture": _ARCHITECTURE, "os": "linux"})
        if name not in self.bases:
            self.bases[name] = self._find_base(name)
        return Stage(self.bases[name].layers, dict(self.bases[name].config))

    def _take(self, instruction: Instruction) -> None:
        if instruction.keyword == "FROM":
            words = list(raw_words(instruction.rest, instruction.escape))
            if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
                raise Refused("FROM takes an image, and perhaps AS and a name.")
            if words[2:]:
                self._names[words[2].lower()] = len(self._written)
            self._written.append([instruction])
        elif self._written:
            self._written[-1].append(instruction)
        elif instruction.keyword == "ARG":
            _Line(instruction, self.globals).declare(self.globals, self.given, {})
        else:
            raise Refused("Only ARG may come before the first FROM.")

    def _stage(self, number: int) -> Stage:
        number %= len(self._written)
        if number not in self._planned:
            self._planned[number] = None
            self._planned[number] = stage = self._plan(number)
            self.stages.append(stage)
        if not (found := self._planned[number]):
            raise Refused("These stages need each other.")
        return found

    def _plan(self, number: int) -> Stage:
        first, *rest = self._written[number]
        with at(first.place):
            line = _Line(first, self.globals)
            wanted = line.flag("platform").lower().removeprefix("linux").strip("/").split("/")[0]
            if wanted not in ("", _ARCHITECTURE, platform.machine()):
                raise Refused(f"This host builds for {_PLATFORM['PLATFORM']} alone.")
            if not (name := line.expand(next(raw_words(first.rest, first.escape)))):
                raise Refused("The image's name is empty. Give its ARG a value, above every FROM.")
            base = self.stage_named(name, number)
            stage = Stage(base, copy.deepcopy(base.config), dict(base.arguments))
            draft = _Draft(self, stage)
            triggers = [
                replace(each, place=f"{first.place} (an ONBUILD of {name})")
                for text in draft.settings.pop("OnBuild", None) or ()
                for each in parse(text, f"{first.place}: ONBUILD")
            ]
        for each in (*triggers, *rest):
            with at(each.place):
                draft.apply(each)
        return stage


class _Line:
    """An instruction, with the variables that it sees."""

    def __init__(self, instruction: Instruction, variables: Mapping[str, str]) -> None:
        self.written, self.variables = instruction, variables
        self.flags = [each[2:].partition("=") for each in instruction.flags if each != "--"]
        for name, _, _ in self.flags:
            if name not in _FLAGS.get(instruction.keyword, "").split():
                raise Refused(f"{instruction.keyword} --{name} is not supported. Remove it.")

    def expand(self, word: str) -> str:
        return expand(word, self.variables, self.written.escape)

    def values(self, name: str) -> list[str]:
        found = ((equals, value) for each, equals, value in self.flags if each == name)
        return [self.expand(value) if equals else "true" for equals, value in found]

    def flag(self, name: str) -> str:
        return "".join(self.values(name)[-1:])

    def words(self) -> list[str]:
        if (listed := self.written.listed) is not None:
            return list(map(self.expand, listed))
        return list(map(self.expand, raw_words(self.written.rest, self.written.escape)))

    def pairs(self) -> dict[str, str]:
        words = list(raw_words(self.written.rest, self.written.escape))
        if "=" not in words[0] and len(words) > 1:
            name, value = self.written.rest.split(None, 1)
            return {self.expand(name): self.expand(value)}
        if wrong := [each for each in words if each.find("=") < 1]:
            raise Refused(f"{wrong[0]} is not NAME=VALUE. Quote a value that has spaces.")
        return {self.expand(e.partition("=")[0]): self.expand(e.partition("=")[2]) for e in words}

    def declare(
        self, arguments: dict[str, str], given: Mapping[str, str], outer: Mapping[str, str]
    ) -> None:
        for word in raw_words(self.written.rest, self.written.escape):
            name, has_default, default = word.partition("=")
            if name in given:
                arguments[name] = given[name]
            elif has_default:
                arguments[name] = self.expand(default)
            elif name in outer:
                arguments[name] = outer[name]


class _Draft:
    """Applies a stage's instructions to it, in order."""

    def __init__(self, plan: Plan, stage: Stage) -> None:
        self._plan, self._stage = plan, stage
        self.settings: dict[str, Any] = stage.config.get("config") or {}
        stage.config["config"] = self.settings
        self._env = dict(each.partition("=")[::2] for each in self.settings.get("Env") or ())
        self._set_variables({} if "PATH" in self._env else {"PATH": SYSTEM_PATH})
        self._has_own_command = False

    def apply(self, written: Instruction) -> None:
        line, settings = _Line(written, self._stage.arguments | self._env), self.settings
        match written.keyword:
            case "ARG":
                line.declare(self._stage.arguments, self._plan.given, self._plan.globals)
            case "ENV":
                self._set_variables(line.pairs())
            case "LABEL":
                self._add("Labels", line.pairs())
            case "MAINTAINER":
                self._stage.config["author"] = written.rest
            case "USER":
                settings["User"] = line.expand(written.rest)
            case "STOPSIGNAL":
                settings["StopSignal"] = line.expand(written.rest)
            case "VOLUME":
                self._add("Volumes", {each: {} for each in line.words()})
            case "EXPOSE":
                self._add("ExposedPorts", _ports(" ".join(line.words())))
            case "SHELL" if written.listed:
                settings["Shell"] = written.listed
            case "SHELL":
                raise Refused('SHELL takes a list in JSON, such as ["/bin/bash", "-c"].')
            case "CMD":
                settings["Cmd"], self._has_own_command = self._command(written), True
            case "ENTRYPOINT":
                settings["Entrypoint"] = self._command(written)
                if not self._has_own_command:
                    settings.pop("Cmd", None)
            case "HEALTHCHECK":
                settings["Healthcheck"] = _health_check(line)
            case "ONBUILD" if written.rest.split()[0].upper() not in ("FROM", "ONBUILD"):
                settings["OnBuild"] = [*settings.get("OnBuild", ()), written.with_heredocs]
            case "WORKDIR":
                folder = settings["WorkingDir"] = self._absolute(line.expand(written.rest))
                owner = settings.get("User") or ""
                self._stage.steps.append(Copy(written.place, (), f"{folder}/", owner=owner))
            case "COPY" | "ADD":
                self._stage.steps.append(self._copy(line))
            case "RUN":
                self._stage.steps.append(self._run(line))
            case _:
                raise Refused("ONBUILD cannot hold FROM or ONBUILD.")
        if len(self._stage.steps) > MAX_LAYERS:
            raise Refused(f"A stage may have at most {MAX_LAYERS} steps that change files.")

    def _set_variables(self, variables: Mapping[str, str]) -> None:
        self._env |= variables
        self.settings["Env"] = [f"{name}={value}" for name, value in self._env.items()]

    def _add(self, name: str, more: Mapping[str, object]) -> None:
        self.settings[name] = {**(self.settings.get(name) or {}), **more}

    def _absolute(self, path: str) -> str:
        joined = posixpath.join("/", self.settings.get("WorkingDir") or "", path)
        return posixpath.normpath(f"/{joined.lstrip('/')}")

    def _command(self, written: Instruction, text: str | None = None) -> list[str]:
        if written.listed is not None:
            return written.listed
        shell = self.settings.get("Shell") or ["/bin/sh", "-c"]
        return [*shell, written.with_heredocs if text is None else text]

    def _origin(self, name: str) -> Stage | None:
        return self._plan.stage_named(name) if name else None

    def _copy(self, line: _Line) -> Copy:
        written, is_add = line.written, line.written.keyword == "ADD"
        *words, target = line.words() or [""]
        if not words:
            raise Refused(f"{written.keyword} needs a source and a destination.")
        if (mode := line.flag("chmod")) and not _MODE.fullmatch(mode):
            raise Refused(f"--chmod={mode} is not a mode, such as 755 or u+x.")
        sources: list[str | Download | Inline] = []
        names = {each.name for each in written.heredocs}
        for word in words:
            if re.match(r"https?://", word) or (is_add and _GIT.match(word)):
                sources.append(_download(word, line))
            elif not (names and (word.startswith("<<") or word in names)):
                sources.append(word)
        if line.flag("checksum") and [type(each) for each in sources] != [Download]:
            raise Refused("--checksum is for one URL.")
        for each in written.heredocs:
            text = each.content
            text = expand(text, line.variables, is_heredoc=True) if each.expands else text
            sources.append(Inline(each.name, text))
        is_folder = posixpath.basename(target) in ("", ".", "..")
        return Copy(
            written.place,
            tuple(sources),
            self._absolute(target).rstrip("/") + "/" * is_folder,
            self._origin(line.flag("from")),
            line.flag("chown"),
            mode,
            tuple(line.values("exclude")),
            line.flag("parents") == "true",
            is_add and {"": None, "true": True}.get(line.flag("unpack"), False),
        )

    def _run(self, line: _Line) -> Run:
        written = line.written
        for name, allowed in (("network", ("default", "none")), ("security", ("sandbox",))):
            if line.flag(name) not in ("", *allowed):
                raise Refused(f"RUN --{name}={line.flag(name)} is not supported. Remove it.")
        is_whole = len(written.heredocs) == 1 and re.fullmatch(r"<<-?\s*\S+", written.rest)
        text = written.heredocs[0].content if is_whole else None
        if not (argv := self._command(written, text)):
            raise Refused("RUN needs a command.")
        return Run(
            written.place,
            str(written),
            tuple(argv),
            tuple(line.variables.items()),
            self.settings.get("User") or "",
            self._absolute(""),
            tuple(self._mount(each) for each in line.values("mount")),
            line.flag("network") == "none",
            text if text and text.startswith("#!") else "",
        )

    def _mount(self, text: str) -> Mount:
        fields = (each.partition("=") for each in next(csv.reader([text.replace("\n", " ")])))
        options = {_ALIASES.get(k.lower(), k.lower()): v if has else "true" for k, has, v in fields}
        kind, target = options.pop("type", "bind"), options.pop("target", "")
        if kind not in _MOUNT_OPTIONS:
            raise Refused(f"RUN --mount=type={kind} is not supported: use bind, cache or tmpfs.")
        if unknown := sorted(options.keys() - _MOUNT_OPTIONS[kind].split()):
            raise Refused(f"A {kind} mount has no option {unknown[0]!r}.")
        if not target or (target := self._absolute(target)) == "/":
            raise Refused("A mount needs a target, other than the root.")
        numbers = [options.get(name, "0") for name in ("uid", "gid")]
        mode = options.get("mode", "1777" if kind == "tmpfs" else "755")
        if not re.fullmatch(r"0*[0-7]{1,4} \d{1,5} \d{1,5}", " ".join([mode, *numbers])):
            raise Refused("A mount's mode is octal, and its uid and gid are numbers.")
        is_writable = options.get("rw", "false" if kind == "bind" else "true") == "true"
        return Mount(
            kind,
            target,
            options.get("source", "/"),
            self._origin(options.get("from", "")),
            options["ro"] != "true" if "ro" in options else is_writable,
            options.get("id", target),
            int(mode, 8),
            (int(numbers[0]), int(numbers[1])),
        )


def _download(url: str, line: _Line) -> Download:
    if line.written.keyword != "ADD":
        raise Refused("COPY takes no URL. Use ADD.")
    if _GIT.match(url):
        raise Refused("ADD of a git repository is not supported. Clone it in a RUN.")
    checksum = line.flag("checksum").lower()
    if checksum and not re.fullmatch(r"sha(?:256|384|512):[0-9a-f]{64,128}", checksum):
        raise Refused("--checksum takes sha256: and the digest in hexadecimal.")
    return Download(url, checksum)


def _ports(text: str) -> dict[str, object]:
    ports: dict[str, object] = {}
    for word in text.lower().split():
        if not (found := _PORTS.fullmatch(word)) or int(found[2] or found[1]) >= 2**16:
            raise Refused(f"{word} is not a port, such as 80 or 53/udp.")
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
        ports |= {f"{number}/{found[3] or 'tcp'}": {} for number in numbers}
    return ports


def _health_check(line: _Line) -> dict[str, Any]:
    kind, rest = [*line.written.rest.split(None, 1), ""][:2]
    if (kind.upper(), bool(rest)) not in (("NONE", False), ("CMD", True)):
        raise Refused("HEALTHCHECK takes NONE, or CMD and a command.")
    listed: Sequence[str] | None = replace(line.written, rest=rest).listed
    test = ["NONE"] if not rest else ["CMD", *listed] if listed else ["CMD-SHELL", rest]
    check: dict[str, Any] = {"Test": test}
    for name, _, _ in line.flags:
        value, key = line.flag(name), name.title().replace("-", "")
        if value == "0" or (name == "retries" and value.isdecimal()):
            check[key] = int(value)
        elif name != "retries" and value and not _DURATION.sub("", value):
            check[key] = round(sum(float(n) * _NANOSECONDS[u] for n, u in _DURATION.findall(value)))
        else:
            raise Refused(f"--{name}={value} is neither a count nor a duration, such as 30s.")
    return check
