"""Holds the reader to `docker compose config`, on generated projects.

For more seeds: python -m tests.in_lab python -m tests.sandboxes.compose.test_differential FROM TO
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.clients import programs
from tests.clients.needs import require
from tests.sandboxes.compose.generated import generate
from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.compose.project import load_project
from tightbox.sandboxes.compose.reader import Value
from tightbox.sandboxes.compose.schema import check_keys, check_shapes, unknown_keys

REFUSED = "refused"
FLAGS = ("privileged", "read_only", "internal", "disable", "required", "external")


def compare(seed, scratch):
    """What Compose and the reader each make of one project, in one spelling."""
    case, project = generate(seed), scratch / "My.Project"
    for name, text in case.files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(text.encode())
    folder = project / case.folder
    environment = case.environment | {
        "HOME": str(Path.home()),
        "PWD": str(folder),
        "DOCKER_CONFIG": str(scratch / "docker"),
        "DOCKER_HOST": f"unix://{scratch}/no-engine",
    }
    named = [word for name in case.named for word in ("-f", name)]
    command = [programs.COMPOSE, *named, "config", "--format", "json"]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    theirs = REFUSED if done.returncode else json.loads(done.stdout.replace("$$", "$"))
    try:
        with contextlib.chdir(folder):
            paths = list(map(Path, case.named)) or [folder]
            read = load_project(paths, environment, with_override=not case.named)
        root = read.root.with_entry("services", read.active_services)
        # A key that may be newer than the reader is not refused. It keeps the audit from holding.
        ours, error = REFUSED if list(unknown_keys(read.root)) else spelled(root), ""
    except TaskError as refusal:
        ours, error = REFUSED, str(refusal)
    if REFUSED in (theirs, ours):
        return (
            theirs == REFUSED,
            ours == REFUSED,
            "".join(done.stderr.splitlines()[-1:]) * bool(done.returncode) + error,
        )
    return essence(theirs, theirs), essence(ours | {"name": read.name}, theirs), ""


def spelled(value):
    if isinstance(value.data, dict):
        return {key: spelled(each) for key, each in value.data.items()}
    if isinstance(value.data, list):
        return list(map(spelled, value.data))
    return value.flag() if value.key in FLAGS else value.data


def essence(project, theirs):
    """By path, leaving out defaults, and the resources that Compose drops as unused."""
    found = {"name": project["name"]}
    for name, service in project["services"].items():
        found[f"services.{name}"] = "there"
        for key, value in service.items():
            spelling = SPELLINGS.get(key, lambda value: value)
            found[f"services.{name}.{key}"] = value and spelling(value)
        found[f"services.{name}.networks"] = sorted(service.get("networks") or ["default"])
        # Compose adds the services whose volumes or namespaces it takes.
        if service.get("volumes_from") or service.get("network_mode"):
            found.pop(f"services.{name}.depends_on", None)
    for section in ("networks", "volumes", "secrets", "configs"):
        for name in theirs.get(section, {}).keys() - {"default"}:
            found[f"{section}.{name}"] = (project[section][name] or {}) | {"name": None}
    return pruned({key: each for key, each in found.items() if ".x-" not in key})


def pruned(value):
    if isinstance(value, dict):
        entries = ((key, pruned(each)) for key, each in value.items())
        return {key: each for key, each in entries if each not in (None, "", "False", [], {})}
    if isinstance(value, list | tuple):
        return list(map(pruned, value))
    return None if value is None else str(value)


def size(text):
    number, unit = re.fullmatch(r"(\d+)([kmg]?)b?", text.lower()).groups()
    return int(number) * 1024 ** " kmg".index(unit or " ")


def words(value):
    return value.split() if isinstance(value, str) else value


def mounts(value):
    items = value.values() if isinstance(value, dict) else value
    fields = ("type", "source", "read_only")
    return {each["target"]: {key: each.get(key) for key in fields} for each in items}


def port(item):
    if isinstance(item, dict):
        return item.get("published", ""), str(item["target"])
    return tuple(["", *item.partition("/")[0].split(":")][-2:])


def sources(items):
    return [each["source"] if isinstance(each, dict) else each.split(":")[0] for each in items]


SPELLINGS = {
    "mem_limit": size,
    "command": words,
    "entrypoint": words,
    "volumes": mounts,
    "ports": lambda items: sorted(set(map(port, items))),
    "secrets": sources,
    "configs": sources,
    "devices": sources,
    "extra_hosts": lambda items: sorted(set(items)),
    "environment": lambda pairs: {name: f"={e}" for name, e in pairs.items() if e is not None},
    "env_file": lambda _: None,
    # Compose names the service's image in a hook that has none.
    "pre_start": lambda hooks: [h | {"image": h.get("image") == "other"} for h in hooks],
    "build": lambda build: (
        build | {"dockerfile": None, "secrets": sorted(set(sources(build.get("secrets", []))))}
    ),
    "depends_on": lambda needs: {name: each["condition"] for name, each in needs.items()},
}


@pytest.mark.parametrize("seed", range(40))
def test_a_generated_project_is_read_as_compose_reads_it(tmp_path, seed):
    require("compose")
    theirs, ours, errors = compare(seed, tmp_path)
    assert ours == theirs, errors


def documents_with_each_key(node, definitions):
    """For a JSON schema: the smallest document that leads to each key."""
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    yield None
    for choice in node.get("oneOf", ()):
        yield from documents_with_each_key(choice, definitions)
    if "items" in node:
        yield from ([each] for each in documents_with_each_key(node["items"], definitions))
    for key, inner in (node.get("properties", {}) | node.get("patternProperties", {})).items():
        if key != "^x-":
            name = key if key.isidentifier() else "a"
            yield from ({name: each} for each in documents_with_each_key(inner, definitions))


def as_value(data, key=""):
    if isinstance(data, dict):
        data = {name: as_value(each, name) for name, each in data.items()}
    elif isinstance(data, list):
        data = [as_value(each, key) for each in data]
    return Value(data, Path("compose.yaml"), 1, key)


def test_every_key_in_composes_own_schema_is_known():
    require("compose")
    program = Path(programs.COMPOSE).read_bytes()
    start = program.rindex(b"{", 0, program.index(b'"title": "Compose Spec'))
    schema, _ = json.JSONDecoder().raw_decode(program[start:][:500_000].decode(errors="replace"))
    documents = list(map(as_value, documents_with_each_key(schema, schema["$defs"])))
    assert len(documents) > 400
    for document in documents:
        check_keys(document)
        check_shapes(document)
    assert [each.key for document in documents for each in unknown_keys(document)] == []


def main(seeds):
    counts = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            theirs, ours, errors = compare(seed, Path(scratch))
        counts["differ" if ours != theirs else REFUSED if ours is True else "read alike"] += 1
        if isinstance(ours, dict):
            for key in sorted(theirs.keys() | ours.keys()):
                if theirs.get(key) != ours.get(key):
                    print(f"{seed} {key}: Compose {theirs.get(key)!r}, ours {ours.get(key)!r}")
        elif ours != theirs:
            print(f"{seed} only {'Compose' if theirs else 'the reader'} refuses: {errors!r}")
    print(dict(counts))


if __name__ == "__main__":
    main(range(int(sys.argv[1]), int(sys.argv[2])))
