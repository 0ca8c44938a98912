"""`tightbox schema` prints the JSON Schema of a task, a ceiling or an event."""

import json
from enum import StrEnum
from typing import Annotated

import typer

from tightbox.evidence.events import event_schema
from tightbox.netpolicy.taskfile import keys
from tightbox.netpolicy.taskfile.schema import json_schema


class Subject(StrEnum):
    TASK = "task"
    CEILING = "ceiling"
    EVENT = "event"


def schema_text(subject: Subject) -> str:
    table = {Subject.TASK: keys.TASK, Subject.CEILING: keys.CEILING}.get(subject)
    made = json_schema(f"tightbox {subject}", table) if table else event_schema()
    return json.dumps(made, indent=2) + "\n"


def schema(subject: Annotated[Subject, typer.Argument(help="What to describe.")]) -> None:
    """Print the JSON Schema of a task, a ceiling or an event."""
    typer.echo(schema_text(subject), nl=False)
