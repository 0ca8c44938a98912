"""Collects what a trial's summary says of commands, files and traffic, and redacts each text."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from typing import Any

from tightbox.evidence.redact import Redactor
from tightbox.evidence.summary import BoundedList, Traffic

# The summary must stay under its 4 MiB, whatever names and commands a trial holds.
_COMMAND_BYTES = 1280 * 1024
_CHANGE_BYTES = 768 * 1024
_MAX_COMMANDS = 20_000
_RECORDED_OUTPUT = 4096
# More than is kept, so that a secret which the cut would split is still recognised.
_EXAMINED_OUTPUT = 64 * 1024


class CommandRecord:
    def __init__(self, telemetry: Telemetry, fields: dict[str, Any]) -> None:
        self._telemetry = telemetry
        self.fields = fields | {"exit_code": None, "seconds": None}
        self._began = time.monotonic()
        self._hits_before = len(telemetry.limits_hit)

    def limit_hit(self) -> str | None:
        return self._telemetry.limit_since(self._hits_before)

    def finish(self, exit_code: int | None, **facts: object) -> float:
        """Returns the command's seconds. Facts that are empty are left out."""
        seconds = time.monotonic() - self._began
        self.fields |= {"exit_code": exit_code, "seconds": round(seconds, 3)}
        self.fields |= {name: value for name, value in facts.items() if value}
        return seconds

    def add_output(self, stdout: bytes | bytearray, stderr: bytes | bytearray) -> None:
        if self._telemetry.records_output:
            self.fields["stdout"] = self._telemetry.tail(stdout, _RECORDED_OUTPUT)
            self.fields["stderr"] = self._telemetry.tail(stderr, _RECORDED_OUTPUT)


class Telemetry:
    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self.records_output = False
        self.limits_hit: list[str] = []
        """Each hit, in order."""
        self._commands: list[CommandRecord] = []
        self._unrecorded = 0

    def begin(self, kind: str, command: Sequence[str] | str, user: str | None) -> CommandRecord:
        fields = {"kind": kind, "command": self.redactor.command(command)}
        record = CommandRecord(self, fields | {"user": user[:64]} if user else fields)
        if len(self._commands) < _MAX_COMMANDS:
            self._commands.append(record)
        else:
            self._unrecorded += 1
        return record

    def limit_since(self, count: int) -> str | None:
        """The last limit that was hit after the first `count`. A CPU limit only slows."""
        return next((name for name in reversed(self.limits_hit[count:]) if name != "cpus"), None)

    def tail(self, output: bytes | bytearray, length: int) -> str:
        return self.redactor.tail(output[-_EXAMINED_OUTPUT:].decode(errors="replace"), length)

    def activity(self, traffic: Traffic, lists: dict[str, BoundedList]) -> dict[str, Any]:
        """The summary's lists, and how many entries each had no room for."""
        commands = BoundedList(_COMMAND_BYTES)
        for record in self._commands:
            commands.append(dict(record.fields))
        commands.omitted += self._unrecorded
        lists = {"commands": commands, **lists}
        cut = {name: kept.omitted for name, kept in lists.items() if kept.omitted}
        return {
            "destinations": traffic.destinations(),
            "packages": traffic.packages(),
            **{name: kept.entries for name, kept in lists.items()},
            "omitted": traffic.omitted | cut,
        }

    def changes(self, changes: Iterable[dict[str, Any]], workspace: str) -> BoundedList:
        kept = BoundedList(_CHANGE_BYTES)
        # If some must go, those of the workspace stay.
        for change in sorted(
            changes, key=lambda each: not each["path"].startswith(f"{workspace}/")
        ):
            path = change["path"] if kept.omitted else self.redactor.path(change["path"])
            kept.append(change | {"path": path})
        return kept
