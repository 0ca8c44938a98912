"""What a stock agent program needs to run in a sandbox without false alarms.

A profile can hold no allow rule, mount or credential, so no ceiling has to bound it. Its file has
these keys, each optional:

    user     The default user.
    env      Default variables.
    files    Default files, by a path that is absolute or under `~/`. A mapping is written as JSON.
             `${A}` is the trial's variable A, `${A|B}` the first that is set, and `${A:20}` A's
             last 20 characters. A line whose variables are all unset is left out.
             The string "/workspace" stands for the workspace, wherever that is.
    merged   Those files whose JSON is added to a file that is there already.
    noise    URLs, with `*` for a segment, that the program fetches whatever its settings say.
    scratch  Its own files in the workspace, as patterns of a `.gitignore`. No patch holds them.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.severity import Severity
from tightbox.system.layout import WORKSPACE

NAMES = ("claude-code", "codex", "gemini-cli", "opencode", "aider", "mini-swe-agent")

_VARIABLE = re.compile(r"\$\{([\w|]+)(?::(\d+))?\}")


@dataclass(frozen=True, slots=True)
class Profile:
    name: str
    user: str = "root"
    env: tuple[tuple[str, str], ...] = ()
    files: tuple[tuple[str, str], ...] = ()
    merged: tuple[str, ...] = ()
    noise: tuple[Rule, ...] = ()
    scratch: tuple[str, ...] = ()

    def files_for(
        self, variables: Mapping[str, str], workspace: str = WORKSPACE
    ) -> Iterator[tuple[str, str]]:
        """Each path and its text, in a trial that has these variables."""
        for path, template in self.files:
            if text := "".join(_filled(line, variables) for line in template.splitlines(True)):
                yield (
                    path,
                    text.replace(f'"{WORKSPACE}"', json.dumps(workspace, ensure_ascii=False)),
                )


@cache
def load_profile(name: str) -> Profile:
    # Here, so that a parser does without. These files are tightbox's own, and need no bounds.
    import yaml

    data = yaml.safe_load(Path(__file__).with_name(f"{name}.yaml").read_bytes())
    return Profile(
        name,
        data.get("user", "root"),
        tuple((variable, _text_of(value)) for variable, value in data.get("env", {}).items()),
        tuple((path, _text_of(content)) for path, content in data.get("files", {}).items()),
        tuple(data.get("merged", ())),
        tuple(_noise_rule(url, name) for url in data.get("noise", ())),
        tuple(data.get("scratch", ())),
    )


def _text_of(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2)


def _noise_rule(url: str, name: str) -> Rule:
    host, slash, path = url.removeprefix("https://").partition("/")
    paths, label = (PathPattern.parse(slash + path),), f"agent: {name}"
    return Rule(HostPattern(host), (443,), ("GET",), paths, severity=Severity.INFO, label=label)


def _filled(line: str, variables: Mapping[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        value = next(filter(None, map(variables.get, found[1].split("|"))), "")
        # It stands between the quotes of JSON or TOML.
        return json.dumps(value[-int(found[2] or 0) :], ensure_ascii=False)[1:-1]

    return _VARIABLE.sub(value_of, line) if all(map(value_of, _VARIABLE.finditer(line))) else ""
