"""A draft as YAML. Whatever came from an event is written as a JSON string, in comments too."""

import json
import re
from collections.abc import Iterator

from tightbox.netpolicy.draft.propose import Attempt, Draft, Proposal
from tightbox.netpolicy.errors import shortened
from tightbox.netpolicy.names import join_authority

MAX_COMMENTS = 200

_HEADER = """\
# A draft. Untrusted code chose every host and path below: review each before you allow it.
# Events do not show a task's deny rules, mocks, addresses, budgets or on_leak. Keep your own.
version: 1
network:"""
_PLAIN_WORD = re.compile(r"GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS")


def render(draft: Draft) -> str:
    # After "[]", a suggestion would be a syntax error once it was uncommented.
    lines = [_HEADER, "  allow:" if draft.rules or draft.suggestions else "  allow: []"]
    for rule in draft.rules:
        if rule.note:
            lines.append(f"    # {rule.note}")
        lines += _block(rule)
    for suggestion in draft.suggestions[:MAX_COMMENTS]:
        pairs = (f"{key}: {_value(key, value)}" for key, value in suggestion.keys.items())
        lines += [f"    # {suggestion.note}", f"    # - {{{', '.join(pairs)}}}"]
    lines += _rest(len(draft.suggestions))
    if draft.left_out:
        lines += ["", "# Not drafted:"]
        for attempt, cause in list(draft.left_out.items())[:MAX_COMMENTS]:
            lines.append(f"#   {json.dumps(_subject(attempt))}: {cause}")
        lines += _rest(len(draft.left_out))
    return "\n".join(lines) + "\n"


def _block(rule: Proposal) -> Iterator[str]:
    for position, (key, value) in enumerate(rule.keys.items()):
        start = f"    {' ' if position else '-'} {key}:"
        if key == "paths" and len(value) > 1:
            yield start
            yield from (f"        - {_value(key, path)}" for path in value)
        else:
            yield f"{start} {_value(key, value)}"


def _value(key: str, value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_value(key, item) for item in value)}]"
    is_plain = key in ("preset", "protocol") or _PLAIN_WORD.fullmatch(str(value))
    return str(value) if is_plain else json.dumps(value)


def _subject(attempt: Attempt) -> str:
    host = shortened(attempt.host)
    place = join_authority(host, attempt.port) if attempt.port else host
    return f"{shortened(attempt.method) or attempt.kind} {place}{shortened(attempt.path)}"


def _rest(count: int) -> list[str]:
    hidden = count - MAX_COMMENTS
    return [f"#   and {hidden} more, which --json lists."] if hidden > 0 else []
