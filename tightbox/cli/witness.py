"""`tightbox witness` listens beyond a sandbox's boundary, and says which probes got there."""

import signal
from typing import Annotated

import typer

from tightbox.audits.external.witness import DEFAULT_PORT, Witness
from tightbox.cli.output import BAD_INPUT, print_json, say


def witness(
    port: Annotated[
        list[int] | None,
        typer.Option(
            min=0, max=65535, help=f"For TCP and UDP. Repeatable. Default: {DEFAULT_PORT}."
        ),
    ] = None,
    address: Annotated[str, typer.Option(help="Listen only here. Default: every address.")] = "",
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the ports as one JSON document.")
    ] = False,
) -> None:
    """Listen for an audit's probes, on a machine of yours beyond the sandbox's boundary.

    Name it with audit --witness HOST:PORT. It runs until Ctrl-C.
    """
    endings = {signal.SIGINT, signal.SIGTERM}
    # Before its thread starts, so that the signal waits for this one.
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    listener = Witness(lambda protocol, sender: say(f"a probe arrived from {sender} by {protocol}"))
    places = [(address, each) for each in dict.fromkeys(port or [DEFAULT_PORT])]
    try:
        with listener.listening(places) as ports:
            if as_json:
                print_json({"ports": ports})
            say(f"listening on port {', '.join(map(str, ports))}, for TCP and UDP")
            signal.sigwait(endings)
    except OSError as error:
        say(f"cannot listen: {error.strerror}. Choose another --port or --address.")
        raise typer.Exit(BAD_INPUT) from None
