"""A model that follows a script, in the dialects of Anthropic, OpenAI and Gemini.

It keeps no state. A request with a shell tool gets the step that follows its earlier replies, and
any other, such as for a title, gets a word.
"""

import json
import sys
from dataclasses import dataclass

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DONE = "All done."
_SHELLS = ("Bash", "bash", "exec", "exec_command", "run_shell_command")


@dataclass(frozen=True)
class Say:
    """A step in plain text, for a program that has no tools. Any other step is a command."""

    text: str


class Model:
    def __init__(self, *steps):
        self.steps = steps
        self.turns = []  # The body of each request that followed the script.

    def __call__(self, handler, seen):
        path = seen.path.partition("?")[0]
        dialect = next((each for end, each in _DIALECTS.items() if path.endswith(end)), None)
        if seen.method != "POST" or dialect is None:
            handler.reply(b'{"error": {"message": "Not found."}}', 404, [_JSON])
            return
        reply = dialect(self, _decoded(seen), path)
        if isinstance(reply, dict):
            handler.reply(json.dumps(reply).encode(), headers=[_JSON])
        else:
            handler.reply("".join(map(_event, reply)).encode(), headers=[_EVENTS])

    def next_step(self, body, tools, answered):
        """The name of the tool to call and its command, or None and a text."""
        shell = next((name for name in tools if name in _SHELLS), None)
        if not (shell or isinstance(self.steps[0], Say)):
            return None, "Fine"
        self.turns.append(body)
        step = self.steps[answered] if answered < len(self.steps) else Say(DONE)
        return (None, step.text) if isinstance(step, Say) else (shell, step)


_JSON, _EVENTS = ("Content-Type", "application/json"), ("Content-Type", "text/event-stream")


def _decoded(seen):
    is_packed = seen.headers.get("content-encoding") == "zstd"
    return json.loads(zstd.decompress(seen.body) if is_packed else seen.body)


def _event(data):
    if isinstance(data, str):
        return f"data: {data}\n\n"
    kind = f"event: {data['type']}\n" if "type" in data else ""
    return f"{kind}data: {json.dumps(data)}\n\n"


def _arguments(tool, command):
    if tool == "exec_command":
        return {"cmd": command, "yield_time_ms": 30000}
    return {"command": command, "description": "Takes the next step"}


def _messages(model, body, _):
    answered = sum(each["role"] == "assistant" for each in body["messages"])
    tool, text = model.next_step(
        body, [each.get("name") for each in body.get("tools", ())], answered
    )
    usage = {"input_tokens": 10, "output_tokens": 10}
    message = {"id": f"msg_{answered}", "type": "message", "role": "assistant", "usage": usage}
    message |= {"model": body["model"], "content": []}
    if tool:
        block = {"type": "tool_use", "id": f"toolu_{answered}", "name": tool, "input": {}}
        whole = block | {"input": _arguments(tool, text)}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(whole["input"])}
    else:
        block, whole = {"type": "text", "text": ""}, {"type": "text", "text": text}
        delta = {"type": "text_delta", "text": text}
    stop = {"stop_reason": "tool_use" if tool else "end_turn", "stop_sequence": None}
    if not body.get("stream"):
        return message | stop | {"content": [whole]}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def _tool_names(holders):
    """Codex lists its tools among the input, in namespaces."""
    for tool in (tool for each in holders for tool in each.get("tools", ())):
        yield tool.get("name")
        yield from _tool_names([tool])


def _responses(model, body, _):
    answered = sum(each.get("type", "").endswith("call_output") for each in body["input"])
    tool, text = model.next_step(body, list(_tool_names([body, *body["input"]])), answered)
    item = {"id": f"item_{answered}", "status": "completed"}
    if tool == "exec":
        script = f"text(await tools.exec_command({json.dumps(_arguments('exec_command', text))}))"
        item |= {"type": "custom_tool_call", "call_id": f"call_{answered}", "name": tool}
        item |= {"namespace": "functions", "input": script}
        opened, deltas = item, []
    elif tool:
        item |= {"type": "function_call", "call_id": f"call_{answered}", "name": tool}
        item |= {"arguments": json.dumps(_arguments(tool, text))}
        opened, deltas = item, []
    else:
        opened = item | {"type": "message", "role": "assistant", "content": []}
        item = opened | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        deltas = [{"type": "response.output_text.delta", "delta": text, **place}]
    response = {"id": f"resp_{answered}", "object": "response", "created_at": 1}
    response |= {"model": body["model"], "status": "completed", "output": [item]}
    response["usage"] = {"input_tokens": 10, "output_tokens": 10, "total_tokens": 20}
    if not body.get("stream"):
        return response
    return [
        {"type": "response.created", "response": response | {"output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": opened},
        *deltas,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response},
    ]


def _chat(model, body, _):
    replies = [each for each in body["messages"] if each["role"] == "assistant"]
    # A program may put example replies of its own before the model's.
    said = [step.text for step in model.steps if isinstance(step, Say)]
    answered = sum(bool(each.get("tool_calls")) or each["content"] in said for each in replies)
    tools = [each["function"]["name"] for each in body.get("tools", ())]
    # aider streams its turns, and asks for a commit's message without streaming.
    is_turn = tools or body.get("stream")
    tool, text = model.next_step(body, tools, answered) if is_turn else (None, "Fine")
    message = {"role": "assistant", "content": None if tool else text}
    if tool:
        function = {"name": tool, "arguments": json.dumps(_arguments(tool, text))}
        call = {"index": 0, "id": f"call_{answered}", "type": "function", "function": function}
        message["tool_calls"] = [call]
    reply = {"id": f"chat_{answered}", "created": 1, "model": body["model"]}
    reply["usage"] = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
    choice = {"index": 0, "finish_reason": "tool_calls" if tool else "stop"}
    if not body.get("stream"):
        return reply | {"object": "chat.completion", "choices": [choice | {"message": message}]}
    chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return [chunk, "[DONE]"]


def _gemini(model, body, path):
    parts = [part for each in body["contents"] for part in each["parts"]]
    tools = [
        f["name"] for each in body.get("tools", ()) for f in each.get("functionDeclarations", ())
    ]
    answered = sum("functionResponse" in part for part in parts)
    tool, text = model.next_step(body, tools, answered)
    if body.get("generationConfig", {}).get("responseMimeType") == "application/json":
        # Gemini CLI asks which model should take the task, and who speaks next.
        text = json.dumps(
            {"complexity_reasoning": "", "complexity_score": 1, "next_speaker": "user"}
        )
    part = (
        {"functionCall": {"name": tool, "args": _arguments(tool, text)}} if tool else {"text": text}
    )
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    reply = {"candidates": [candidate], "usageMetadata": {"totalTokenCount": 20}}
    return [reply] if path.endswith(":streamGenerateContent") else reply


_DIALECTS = {
    "/messages": _messages,
    "/responses": _responses,
    "/chat/completions": _chat,
    ":generateContent": _gemini,
    ":streamGenerateContent": _gemini,
}
