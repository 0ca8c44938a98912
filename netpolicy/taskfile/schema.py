"""Makes JSON Schemas from the declared keys, for editors.

A schema accepts whatever the readers do, as an ordinary YAML parser sees it. It checks keys, shapes
and choices, and leaves the rest to the readers. It is draft 7, which every editor understands.
"""

from collections.abc import Iterable
from typing import Any

from tightbox.netpolicy.taskfile.keys import Form, Key, Kind, Table
from tightbox.netpolicy.taskfile.nodes import FLAGS

type Schema = dict[str, Any]

_SCALAR = ["string", "number", "boolean", "null"]
_PADDING = "[^!-~]*"  # Takes in the spaces, curly quotes and invisible marks that readers trim.


def json_schema(title: str, table: Table) -> Schema:
    definitions: list[Schema] = []

    def reference(form: Form) -> Schema:
        if (schema := of_form(form)) not in definitions:
            definitions.append(schema)
        return {"$ref": f"#/definitions/{definitions.index(schema)}"}

    def of_key(key: Key) -> Schema:
        # Validators ignore what stands beside a $ref, and editors show it.
        default = {} if key.default is None else {"default": key.default}
        return {"description": key.description} | default | reference(key.form)

    def of_table(table: Table) -> Schema:
        required = [name for name, key in table.items() if key.required]
        mapping = {
            "type": "object" if required else ["object", "null"],
            "properties": {name: of_key(key) for name, key in table.items()},
            "patternProperties": {_spelt([name]): reference(table[name].form) for name in table},
            "additionalProperties": False,
        } | ({"allOf": list(map(_having, required))} if required else {})
        short = [reference(key.form) for key in table.values() if key.short]
        return {"anyOf": [mapping, *short]} if short else mapping

    def of_form(form: Form) -> Schema:
        match form:
            case dict():
                return of_table(form)
            case list([item]):
                one = reference(item)
                return {"anyOf": [{"type": ["array", "null"], "items": one}, one]}
            case tuple():
                return _choice(form)
            case range():
                bounds = {"minimum": form[0], "maximum": form[-1], "pattern": r"^\D*\d+\D*$"}
                return {"type": ["integer", "string"]} | bounds
            case Kind.AMOUNT:
                return {"type": ["number", "string"]}
            case Kind.FLAG:
                return {"anyOf": [{"type": "boolean"}, _choice(FLAGS)]}
            case Kind.PAIRS:
                values = reference([Kind.TEXT])
                return {"type": ["object", "null"], "additionalProperties": values}
            case Kind.VARIABLES:
                values = {"items": {"type": "string"}, "additionalProperties": {"type": _SCALAR}}
                return {"type": ["object", "array", "string", "null"]} | values
        return {"type": _SCALAR} if form is Kind.TEXT else {}

    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": title}
    return head | of_table(table) | {"definitions": {str(n): d for n, d in enumerate(definitions)}}


def _choice(words: Iterable[str]) -> Schema:
    # To a YAML parser, a word of digits is a number.
    offered = [int(word) if word.isdigit() else word for word in words]
    message = f"Use one of: {', '.join(words)}."
    respelt = {"type": "string", "pattern": _spelt(words), "patternErrorMessage": message}
    return {"anyOf": [{"enum": offered}, respelt]}


def _having(name: str) -> Schema:
    respelt = {"not": {"propertyNames": {"not": {"pattern": _spelt([name])}}}}
    return {"anyOf": [{"required": [name]}, respelt]}


def _spelt(words: Iterable[str]) -> str:
    """A pattern for the spellings that the readers fold into these. A pattern can have no flags."""

    def either(char: str) -> str:
        return "[-_]" if char in "-_" else f"[{char}{char.upper()}]"

    return f"^{_PADDING}({'|'.join(''.join(map(either, word)) for word in words)}){_PADDING}$"
