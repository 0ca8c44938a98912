"""An HTTP request, as the policy sees it."""

import re
from collections.abc import Container
from dataclasses import dataclass, field

# What a method or a header's name must be (RFC 9110, section 5.6.2).
HTTP_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


@dataclass(frozen=True, slots=True)
class Request:
    scheme: str
    host: str  # Already normalised.
    port: int
    method: str
    target: str  # As sent, with its query.
    websocket: bool = False
    has_body: bool = False
    headers: tuple[tuple[bytes, bytes], ...] = ()
    body: bytes | None = None  # None until it is whole. A mock that needs it says `needs_body`.
    # Of the responses and items that this host has stored for the trial.
    own_ids: Container[str] = field(default=(), compare=False, repr=False)
    # What a recording has made of the body, which is costly and is asked for more than once.
    comparable: dict[object, str | None] = field(default_factory=dict, compare=False, repr=False)
