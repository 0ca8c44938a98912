"""Follows the advice in a refusal to the letter, as someone who knows nothing else would."""

import json
import re
from copy import deepcopy

_PLACE = r"((?:[\w-]+\.)+(?:allow|deny))\[(\d+)\]"
_REMOVED = object()


class Pasted(str):
    """YAML that goes into a task as it is, so that the task loader is the first to read it."""


def text_of(task):
    if isinstance(task, dict):
        return f"{{{', '.join(f'{key}: {text_of(value)}' for key, value in task.items())}}}"
    if isinstance(task, list):
        return f"[{', '.join(text_of(each) for each in task if each is not _REMOVED)}]"
    return task if isinstance(task, Pasted) else json.dumps(task)


def body_of(task):
    return "".join(f"{key}: {text_of(value)}\n" for key, value in task.items())


def followed(task, advice):
    """The task with every edit that `advice` names. Equal to `task` if it names none."""
    task = deepcopy(task)

    def rules(place):
        *sections, last = place.split(".")
        section = task
        for key in sections:
            section = section.setdefault(key, {})
        return section.setdefault(last, [])

    def each(pattern):
        return re.findall(pattern.replace("RULE", _PLACE), advice)

    for values, key, place, index in each(r"add (\[[^]]*\]) to (addresses|tools) in RULE"):
        rules(place)[int(index)].setdefault(key, []).append(Pasted(values[1:-1]))
    for place, index in each("remove it from deny_packages in RULE"):
        del rules(place)[int(index)]["deny_packages"]
    for key, place, index in each(r"raise (\w+) in the budget of RULE"):
        rules(place)[int(index)]["budget"][key] *= 1000
    for key in each(r"raise (\w+) in network\.budget"):
        task["network"]["budget"][key] *= 1000
    for place, index in re.findall(_PLACE, advice.partition("set on_leak: pass in")[2]):
        rules(place)[int(index)]["on_leak"] = "pass"
    if each(r"raise network\.idle_timeout"):
        task["network"]["idle_timeout"] = "1m"
    if each("remove ask from each rule"):
        for rule in rules("network.allow"):
            rule.pop("ask", None)
    for place, index in each("remove or narrow RULE"):
        rules(place)[int(index)] = _REMOVED
    for rule, place in each(r"add (\{host: .*\}) to ([\w.-]+\.allow)"):
        rules(place).append(Pasted(rule))
    return task
