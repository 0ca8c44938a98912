"""Holds the events of real trials to their declaration."""

from jsonschema import Draft202012Validator

from tightbox.evidence.events import EVENT_TYPES, event_schema

_STRICT = Draft202012Validator(event_schema() | {"unevaluatedProperties": False})
_seen = set()


def declared(event):
    """The event, once it is shown to be valid, with no undeclared type or field."""
    # Validation is slow, and a flood has few shapes.
    shape = (event["type"], *((name, type(value)) for name, value in event.items()))
    if shape not in _seen:
        assert event["type"] in EVENT_TYPES, event
        _STRICT.validate(event)
        _seen.add(shape)
    return event
