"""An agent's calls to a model. Runs in a sandbox or outside, and prints each turn's milliseconds.

python3 - SOURCE START TURNS SECONDS CLIENTS
"""

import http.client
import json
import sys
import time
from pathlib import Path

HOST = "model.allowed.test"
HISTORY, TURN = 1_000_000, 3000

_TOOL = {"name": "read", "description": "Read a file.", "input_schema": {"type": "object"}}


def turn(number: int, text: str, *, is_last: bool = False) -> bytes:
    """A tool's call and its result. Agents move the mark for the provider's cache to the last."""
    call = {"type": "tool_use", "id": f"t{number}", "name": "read", "input": {"part": number}}
    result = {"type": "tool_result", "tool_use_id": f"t{number}", "content": text}
    mark = {"cache_control": {"type": "ephemeral"}} if is_last else {}
    messages = [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result | mark]},
    ]
    return json.dumps(messages)[1:-1].encode()


def body_of(turns: list[bytes]) -> bytes:
    form = (
        b'{"model": "example", "max_tokens": 4096, "messages": [%s], "tools": [%s], "stream": true}'
    )
    opening = b'{"role": "user", "content": "Find the bug."}'
    return form % (b", ".join([opening, *turns]), json.dumps(_TOOL).encode())


def converse(source: str, turns: int, seconds: float, clients: int) -> list[float]:
    connection = http.client.HTTPSConnection(HOST, timeout=120)
    pieces = enumerate(source[at : at + TURN] for at in range(0, len(source), TURN))
    history, length = [], 0
    while length < HISTORY:
        history.append(turn(*next(pieces)))
        length += len(history[-1])

    def call(wait_for: int = 1) -> float:
        number, text = next(pieces)
        body = body_of([*history, turn(number, text, is_last=True)])
        history.append(turn(number, text))
        headers = {"Content-Type": "application/json", "X-Wait-For": str(wait_for)}
        began = time.perf_counter()
        connection.request("POST", "/v1/messages", body, headers)
        response = connection.getresponse()
        taken = time.perf_counter() - began
        if str(len(body)).encode() not in (answer := response.read()) or response.status != 200:
            sys.exit(f"the call got status {response.status}: {answer[:300]!r}")
        return 1000 * taken

    # The first and last calls do not count: they keep the clients' starts and exits apart.
    call(wait_for=clients)
    deadline = time.monotonic() + seconds
    times = [call() for _ in range(turns) if time.monotonic() < deadline]
    call(wait_for=clients)
    return times


if __name__ == "__main__":
    path, start, *numbers = sys.argv[1:]
    print(*converse(Path(path).read_text("utf-8")[int(start) :], *map(int, numbers)))
