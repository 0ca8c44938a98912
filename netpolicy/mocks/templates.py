"""A mock's template. What a request holds is only ever a value, escaped to suit the reply."""

import json
from typing import Any

from jinja2 import ChainableUndefined, TemplateSyntaxError, Undefined, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup

MAX_OUTPUT = 8 * 1024 * 1024


def check_template(text: str) -> None:
    """Raises `TemplateSyntaxError`, also for a filter that does not exist."""
    # Only parsed: the compiler works out constant expressions, which could take for ever.
    environment = _environment("")
    tree = environment.parse(text)
    for used in tree.find_all(nodes.Filter):
        if used.name not in environment.filters:
            raise TemplateSyntaxError(f"there is no filter named {used.name}", used.lineno)


class Renderer:
    """Bounds the output. Time and memory are for its process to bound."""

    def __init__(self, text: str, content_type: str) -> None:
        self._template = _environment(content_type.lower()).from_string(text)

    def render(self, **values: object) -> bytes:
        output = bytearray()
        for piece in self._template.generate(values):
            output += piece.encode(errors="replace")
            if len(output) > MAX_OUTPUT:
                raise OverflowError(f"the output is over {MAX_OUTPUT >> 20} MiB")
        return bytes(output)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # So that request.json.items is the request's field, and not a method of dict.
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _environment(content_type: str) -> _Environment:
    is_json = "json" in content_type
    environment = _Environment(
        undefined=ChainableUndefined,
        autoescape=not is_json and ("html" in content_type or "xml" in content_type),
        finalize=_as_json_text if is_json else None,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"default": lambda _: None}
    return environment


def _as_json_text(value: object) -> object:
    """Safe between quotes. A whole value of any type needs the filter `tojson`."""
    if isinstance(value, Markup | Undefined):
        return value
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return json.dumps(text)[1:-1]
