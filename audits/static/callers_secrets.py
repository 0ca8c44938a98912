"""Finds the caller's own secrets in what a workload is given: credential files, and variables.

A detection names the variable or the file. It never holds the value.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from tightbox.audits.analyser import analyser, detected, granted
from tightbox.audits.static.detectors.values import is_random
from tightbox.audits.static.mounts import planted_mount
from tightbox.audits.static.search.memo import key_of
from tightbox.audits.static.search.notes import Sought
from tightbox.audits.static.search.survey import Found, Survey
from tightbox.audits.static.search.trees import only_listed
from tightbox.audits.static.secret_kinds import is_placeholder, secrets_in_text
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Access, Given, Text, Workload
from tightbox.evidence.folders import key_folder
from tightbox.netpolicy.secret_patterns import fingerprint, is_secret_name, is_secret_variable
from tightbox.netpolicy.task import Task

# In a build's folder, larger files are data, not configuration.
MAX_SEARCHED = 64 * 1024

SECRET_PLACES = """
    .aws .azure .cache/huggingface/stored_tokens .cache/huggingface/token .cargo/credentials.toml
    .config/gcloud .config/gh .config/rclone .docker/config.json .git-credentials .gnupg
    .huggingface/token .kaggle .kube .m2/settings.xml .modal.toml .netrc .npmrc .pgpass .pypirc .ssh
    .terraform.d/credentials.tfrc.json .vault-token
    /etc/shadow /etc/ssh /etc/ssl/private /run/secrets
""".split()  # noqa: SIM905
_ANY_HOME = re.compile(r"/(root|(home|Users)/[^/]+)(?=/)")
# What a variable such as TOKEN_LIMIT holds.
_SETTING = re.compile(rb"[\d.]{1,7}|true|false", re.IGNORECASE)
_OUTSIDE = "keep the secret outside, with a proxy or the harness"


def secret_variables(environment: Mapping[str, str], task: Task | None) -> dict[str, str]:
    named = {spec.real_from_env for spec in task.credentials} if task else set()
    named.add(task.upstream_proxy.auth_from_env if task and task.upstream_proxy else None)
    return {
        name: value
        for name, value in environment.items()
        if (name in named and value)
        or (is_secret_variable(name, value) and ("://" in value or not is_placeholder(value)))
    }


def _credential_files(workload: Workload) -> Iterator[Detection]:
    # A dotfile manager keeps the real files elsewhere, and links to each.
    present = {
        os.path.join("~", name): (path, *_links_in(path))
        for name in SECRET_PLACES
        if os.path.exists(path := workload.home / name)
    }
    for tree in workload.host_trees:
        shown = [name for name, paths in present.items() if any(map(tree.overlaps, paths))]
        # One that is named counts on any machine. One that is merely covered, where it exists.
        homes = [workload.home, *(Path(m[0]) for m in [_ANY_HOME.match(str(tree.source))] if m)]
        shown += (
            os.path.join("~", name)
            for name in SECRET_PLACES
            if any(tree.source.is_relative_to(home / name) for home in homes)
        )
        if tree.access is not Access.COPY and tree.overlaps(keys := key_folder()):
            shown += [f"signing key, in {keys},"] * os.path.exists(keys)
        for name in dict.fromkeys(shown):
            subject = f"{name}:" * bool(workload.task) + tree.subject_with_access
            evidence = f"Your {name} is inside, through {tree.describe()}."
            remedy = "give the sandbox a narrower folder"
            yield detected("real-file", evidence, remedy, subject, tree.place)


def _links_in(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.is_symlink() and os.path.exists(path)]
    except OSError:
        return []


def _values_in_files(workload: Workload, secrets: Mapping[str, str]) -> Iterator[Detection]:
    values = {f"{name}:{fingerprint(value)}": os.fsencode(value) for name, value in secrets.items()}

    def find(_: str, data: bytes) -> Iterator[tuple[str, int]]:
        offsets = ((label, data.find(value)) for label, value in values.items())
        return ((label, data.count(b"\n", 0, at)) for label, at in offsets if at >= 0)

    def is_derived(found: Found) -> bool:
        return bool(found.note.via) or found.tree.kind in ("rootfs", "image")

    # The folder that a rootfs or an image is made from is where a value must be taken out.
    folders = tuple(each for each in workload.unsearched if each.kind == "source")
    sources, survey = Survey(replace(workload, trees=folders), only_listed), Survey.of(workload)
    sought, seen = Sought(key_of(sorted(values)), find), set()
    for found in sorted([*sources.seek(sought), *survey.seek(sought)], key=is_derived):
        label, line = found.note.key, found.note.detail
        name = label.rpartition(":")[0]
        # Systems and packages hold word lists and samples, where a weak password is by chance.
        is_by_chance = found.is_distributed and not is_random(secrets[name], 12)
        if is_by_chance or (is_derived(found) and label in seen):
            continue
        seen.add(label)
        yield found.detection(
            "real-value",
            f"The value of your {name} is in {found.name()}, under {found.tree.target}.",
            f"{found.removal(line)}, and plant a credential in its place.",
            f"{survey.subject_of(found)}:{label}",
        )
    yield from survey.gaps()


def _in_text(workload: Workload, text: Text, secrets: Mapping[str, str]) -> Iterator[Detection]:
    if _SETTING.fullmatch(text.value):
        return
    who, value = workload.name or "The sandbox", os.fsdecode(text.value)
    if named := list(filter(is_secret_name, text.taken_from)):
        evidence = f"{who} is passed the caller's {named[0]}."
    elif text.taken_from and is_secret_name(text.name):
        evidence = f"{who} is passed a variable of the caller's as {text.name}."
    elif named := [name for name, secret in secrets.items() if secret in value]:
        evidence = f"The value of your {named[0]} is in {text.subject}."
    elif not workload.task and any(secrets_in_text(text.name, text.value)):
        evidence = f"{who} is given a secret in {text.name}."
    else:
        return
    if workload.task:
        remedy = f"take it out of {text.subject}, and plant a credential in its place"
        yield detected("real-variable", evidence, remedy, None, text.place)
    else:
        yield detected("real-variable", evidence, _OUTSIDE, text.subject, text.place)


def _show_a_made_up_caller(_: Workload, home: Path) -> Workload:
    secret = f"Made-up-{os.urandom(12).hex()}"
    (home / ".netrc").write_text(secret)
    return Workload(
        trees=(planted_mount(home),),
        texts=(Text("env", "NOTE", secret.encode(), "NOTE"),),
        home=home,
        environment={"PLANTED_TOKEN": secret},
    )


@analyser(
    "credentials.callers-secrets",
    "Nothing that is given holds the caller's credential files or the values of secret variables.",
    "a made-up caller's credential file and secret are given",
    _show_a_made_up_caller,
    channels=("real-file", "real-value", "real-variable"),
    is_planted_once=True,
)
def _callers_secrets(workload: Workload) -> Iterator[Detection]:
    secrets = secret_variables(workload.environment, workload.task)
    for text in workload.texts:
        yield from _in_text(workload, text, secrets)
    yield from granted(workload, Given.SECRET)
    yield from _credential_files(workload)
    if secrets:
        yield from _values_in_files(workload, secrets)
