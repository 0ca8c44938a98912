"""Reads waivers, which a task and a ceiling spell alike."""

import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

from tightbox.netpolicy.ceiling import Waiver
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.nodes import Node, Section

_CHECK = re.compile(r"[a-z-]+\.[a-z0-9.-]+")
# A star is part of some subjects, in a wildcard host or a request's path. It is never in these.
_GLOB = re.compile(r"[*?./ ]+|[.~]*/\S*\*\S*|[^/]*\*")
# None of these leaves the order of day and month in doubt.
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_WAY_OUT = "Copy one finding's whole id from the audit."
_BAD_SCOPE = re.compile(r"\\|^!|\{.*,.*\}|\[.*\]|[,;]\s|[^/]\*\*|\*\*[^/]|[*?].*/\.\.(/|$)")


def read_waiver(node: Node) -> Waiver:
    return _read_terms(node.section(keys.WAIVER))


def read_scoped_waiver(node: Node) -> Waiver:
    section = node.section(keys.SCOPED_WAIVER)
    if "tasks" in section and not section["tasks"].items():
        raise section["tasks"].error("is empty. List paths, or remove it to waive for every task.")
    return replace(_read_terms(section), tasks=section.each("tasks", _read_scope))


def _read_terms(section: Section) -> Waiver:
    finding = section.read("finding", _read_finding, "")
    reason = section.read("reason", _read_prose, "")
    owner = section.read("owner", _read_prose, "")
    expires = section.read("expires", _read_day, date.min)
    if missing := [key for key in keys.WAIVER if key not in section]:
        raise section.node.error(f"has no {' and no '.join(missing)}. A waiver needs all four.")
    return Waiver(finding, reason, owner, expires, section.node.line)


def _read_scope(node: Node) -> Path:
    written = unicodedata.normalize("NFC", node.word())
    if _BAD_SCOPE.search(written):
        raise node.bad_value('which is not one path pattern. Write one like "tasks/**/task.yaml".')
    if not re.search(r"[/*?]|\.(ya?ml|json)$", written):
        raise node.bad_value(
            "which looks like a task's name, and any author could take that. Write the path of "
            'its file or folder from the ceiling\'s folder, like "tasks/build/".'
        )
    if written.startswith("~/"):
        written = os.path.realpath(os.path.expanduser("~")) + written[1:]
    # A task is known by its real folder. To follow a link here would let its maker move the scope.
    return Path(os.path.normpath(node.source.folder / written))


def _read_finding(node: Node) -> str:
    check, _, subject = (part.strip() for part in node.word().partition(":"))
    if re.search(r"[*?]", check) or _GLOB.fullmatch(subject):
        raise node.bad_value(f"a pattern, but a waiver accepts one finding. {_WAY_OUT}")
    if not _CHECK.fullmatch(check):
        raise node.bad_value(f"which is not the id of a finding. {_WAY_OUT}")
    if not subject:
        raise node.bad_value(f"a whole check, but a waiver accepts one finding. {_WAY_OUT}")
    return f"{check}:{subject}"


def _read_prose(node: Node) -> str:
    if isinstance(node.value, str):
        node = replace(node, value=" ".join(node.value.split()))
    return unicodedata.normalize("NFC", node.word())


def _read_day(node: Node) -> date:
    text = " ".join(node.word().replace(",", " ").split())
    for form in _DATES:
        with suppress(ValueError):
            return datetime.strptime(text, form).date()
    raise node.bad_value("which is not one day. Write year, month and day, like 2030-01-31.")
