"""The stored form of a task's parts, and the digest of what a task means.

Users hold digests, certificates and outboxes made from the names in `_FORMS`, so no stored name or
mark may change. A class or an attribute that the table lacks is an error, never a new digest.
"""

import hashlib
import json
import os
from binascii import hexlify
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from tightbox.netpolicy.images import LocalImage
from tightbox.system.sealed import SealedFile, Span

# By class, so that nothing need be imported. Each word is one attribute.
#   name       The attribute, stored under its own name.
#   name=attr  An attribute that has been renamed since.
#   name?      Left out of a digest while it has its default.
#   name??     Left out of a certificate then too. Add new attributes this way.
_FORMS = {
    "Task": "path name digest sandbox policy extra_ca credentials production upstream_proxy setup "
    "artifacts grader ceiling responses patterns alarms compose waivers?? left_out?? agent??",
    "Profile": "name user env files merged noise scratch",
    "SandboxConfig": "backend workspace user env mounts time_limit limits? rootfs? tools? "
    "services? image? build? runtime? recipe? volumes? tmpfs? host_inputs? sudo?? "
    "storage?? lookup?? "
    "workdir?? insists_on_root??",
    "Mount": "source target writable",
    "Volume": "name target writable",
    "Recipe": "dockerfile args target is_offline? task_folder??",
    "Limits": "cpus memory disk processes output artifacts",
    "Tool": "name",
    "Service": "run ready user timeout",
    "Setup": "run allow deny user time_limit limits? open??",
    "Grader": "run source score time_limit limits? sees??",
    "Production": "hosts ranges paths",
    "CredentialSpec": "name kind env file use_at? real_from_env?",
    "Response": "action severity count pattern hold label",
    "Thresholds": "host_scan port_scan dns_data loop",
    "Sink": "kind url url_from_env path secret_from_env extra_ca format min_severity heartbeat",
    "NetworkSection": "allow deny extra_ca upstream_proxy? budget? on_deny? idle_timeout? "
    "ask_timeout? synthetic_range?? open??",
    "Policy": "allow deny mocks production_ranges budget on_deny idle_timeout ask_timeout "
    "asks_unlisted replay production_hosts?? noise?? synthetic_range?? open??",
    "UpstreamProxy": "host port auth_from_env resolves",
    "Rule": "host ports methods paths addresses severity label protocol? on_leak? preset? budget? "
    "ask?? faults??",
    "HostPattern": "name wildcard",
    "PathPattern": "text forms loose_forms",
    "Preset": "name repos tools? deny_packages",
    "Budget": "requests rate bytes_sent",
    "Rate": "count seconds",
    "Fault": "kind rate seconds status after",
    "Mock": "host method path status headers body label ports ask?? match?? require_credential?? "
    "answer?? forward?? faults?? item_path?? host_files??",
    "Conditions": "query headers json",
    "FixedReply": "status headers body",
    "ReplySequence": "replies",
    "EventStream": "events",
    "Template": "text",
    "Collection": "name id_field items",
    "Handler": "path function source timeout",
    "Forward": "address port",
    "ComposeService": "name sandbox host_names entrypoint command working_dir user healthcheck "
    "needs ports restart keeps_input_open volume_folders? is_cut_off extra_hosts??",
    "Healthcheck": "test interval timeout retries start_period",
    "Ceiling": "path digest production shared waivers allow deny budget? setup_allow setup_deny "
    "mounts workspace rootfs? grader_source tools? credentials extra_ca upstream_proxy? "
    "mock_files? mock_handlers? mock_forwards? "
    "tier?? images?? may_build?? maxima?? alarms?? stack?? certificates?? may_sudo?? "
    "open?? setup_open??",
    "CertificateRules": "required keys revoked",
    "Waiver": "finding reason owner expires tasks??",
    "Maximum": "section name value",
    "ImagePattern": "text",
    "MountGrant": "source target writable",
    "SecretGrant": "real_from_env use_at",
}

# These say where something was written, and not what it means.
_NEVER_STORED = ("line", "origin")

_SPAN = os.urandom(16).hex()  # Holds the place of a large body. No task can spell it.
_PIECE = 64 * 1024
_KNOWN: WeakKeyDictionary[SealedFile, dict[bytes, str]] = WeakKeyDictionary()


def wire_form(value: Any, *, optional: tuple[str, ...] = ("??",)) -> dict[str, Any]:
    """Its parts by their stored names, less those with an `optional` mark and their default."""
    if is_dataclass(value):
        defaults = {f.name: f.default for f in fields(value)}
    else:
        # Of a plain class, an optional part is stored only if the class gives its default.
        defaults = {name: getattr(type(value), name, own) for name, own in vars(value).items()}
    return {
        name: getattr(value, attribute)
        for name, attribute, mark in _form_of(type(value).__name__, tuple(defaults))
        if not (mark in optional and getattr(value, attribute) == defaults[attribute])
    }


@cache
def _form_of(kind: str, attributes: tuple[str, ...]) -> list[tuple[str, str, str]]:
    form = []
    for word in _FORMS.get(kind, "").split():
        name, _, attribute = word.rstrip("?").partition("=")
        form.append((name, attribute or name, "?" * word.count("?")))
    actual = {each for each in attributes if each not in _NEVER_STORED and not each.startswith("_")}
    if odd := actual ^ {attribute for _, attribute, _ in form}:
        raise TypeError(f"{kind} and its stored form in {__name__} differ in {sorted(odd)}.")
    return form


def digest_of(content: Mapping[str, object], folder: Path) -> str:
    """The same whatever the file's comments, layout, encoding or folder."""

    def plain(value: object) -> object:
        if is_dataclass(value):
            form = wire_form(value, optional=("?", "??"))
            if local := LocalImage.parse(form.get("image") or ""):
                form["image"] = str(local.seen_from(folder))
            return form
        if isinstance(value, Path) and value.is_relative_to(folder):
            return f"./{value.relative_to(folder)}"
        if isinstance(value, Span):
            spans.append(value)
            return _SPAN
        return value.hex() if isinstance(value, bytes) else str(value)

    spans: list[Span] = []
    text = json.dumps(content, default=plain, sort_keys=True).encode()
    if not spans:
        return hashlib.sha256(text).hexdigest()
    # Large bodies are hashed piece by piece, and only the first time that their task is loaded.
    known = _KNOWN.setdefault(spans[0].file, {})
    outline = hashlib.sha256(text + ascii([each.place for each in spans]).encode()).digest()
    if outline not in known:
        first, *rest = text.split(_SPAN.encode())
        digest = hashlib.sha256(first)
        for span, following in zip(spans, rest, strict=True):
            for start in range(0, len(span), _PIECE):
                digest.update(hexlify(span[start : start + _PIECE]))
            digest.update(following)
        known[outline] = digest.hexdigest()
    return known[outline]
