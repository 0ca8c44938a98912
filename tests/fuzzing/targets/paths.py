"""Request paths and their patterns. An input is a target and two patterns, one on each line."""

import posixpath
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from urllib.parse import unquote

from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import (
    BadPath,
    PathPattern,
    RequestPath,
    covers_every_reading,
    covers_some_reading,
    normalise_path,
)
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Preset, PresetName, Rule

WORDS = [
    *rb"/ // . .. /../ /./ %2e %2F %252f %5c \ ; %3b ? %3f # %23 * ** /**/ %20 %00 %".split(),
    *rb"%c0%af %u002e %ff %C3%A9 e%CC%81 @ - .tgz .whl .deb .crate .git".split(),
    *(each.encode() for each in " \u00e9\u00df\u0130"),
]
HOST = HostPattern("a.test")
PRESETS = [
    Policy([Rule(HOST, preset=Preset(name, repos=("org/project",), deny_packages=denied))])
    for name in PresetName
    for denied in [() if name in (PresetName.GIT_FETCH, PresetName.MODEL_API) else ("banned",)]
]


def seeds():
    return [
        b"/v1/admin/users?x=1\n/v1/**\n/v1/admin/**",
        b"/v1/%2e%2e/admin;x/\n/*/admin*\n/v1/admin",
        b"/a%2Fb//c/../d.json\n/a%2fb/**/*.json\n/a%2fb/*/d*.json",
        b"/caf%C3%A9/A./\n/**/a\n/caf\xc3\xa9/a",
        b"/simple/left-pad/\n/simple/*/\n/simple/l*-*d/",
        b"/packages/ab/left_pad-1.0-py3-none-any.whl\n/**\n/",
        b"/@scope/banned/-/banned-1.0.0.tgz\n/@*/**\n/@scope/*",
        b"/debian/pool/main/b/banned/banned_1.0-1_amd64.deb\n/**/*.deb\n/debian/**/b*.deb",
        b"/api/v1/crates/banned/1.0.0/download\n/api/**\n/api/*",
        b"/org/project.git/info/refs?service=git-upload-pack\n/org/**\n/org/*/**",
        b"/v1/chat/completions\n/v1/*/*\n/v1/chat/*",
    ]


def check(data):
    target, *texts = data[:400].decode(errors="surrogateescape").split("\n")
    patterns = []
    for text in texts[:2]:
        with suppress(BadPath):
            patterns.append(PathPattern.parse(text))
    usual = normalise_path(target)
    assert not {".", ".."} & set(usual.split("/")) and "//" not in usual
    assert "%" in usual or normalise_path(usual) == usual

    request, readings = (
        Request("https", HOST.name, 443, "GET", target),
        RequestPath(target).readings,
    )
    for policy in PRESETS:
        assert policy.judge(request).denied or readings
    for pattern in patterns:
        _no_server_is_reached_against_the_rule(pattern, request)
        for reading in readings or ():
            assert pattern.matches(reading) == any(_fits(form, reading) for form in pattern.forms)
    if readings and len(patterns) == 2 and patterns[0].covers(patterns[1]):
        for covers in (covers_every_reading, covers_some_reading):
            assert covers(patterns[:1], readings) or not covers(patterns[1:], readings)


def _no_server_is_reached_against_the_rule(pattern, request):
    rule = Rule(HOST, paths=(pattern,))
    is_allowed = not Policy([rule]).judge(request).denied
    is_denied = Policy([Rule(HOST)], [rule]).judge(request).denied
    assert is_denied or not is_allowed
    for path in _as_servers_read(request.target) if request.target.startswith("/") else ():
        if "%" not in path:
            is_within = any(_fits(form, tuple(path.split("/")[1:])) for form in pattern.forms)
            assert is_denied if is_within else not is_allowed, path


def _as_servers_read(target):
    """Shares no code with the rewrites that it checks."""
    path = target.partition("?")[0]
    once = unquote(path, errors="surrogateescape")
    bare = "/".join(segment.partition(";")[0] for segment in once.split("/"))
    for each in (
        path,
        once,
        unquote(once, errors="surrogateescape"),
        bare,
        once.replace("\\", "/"),
    ):
        yield each
        resolved = posixpath.normpath("/" + each.lstrip("/"))
        yield resolved.rstrip("/") + "/" if each.endswith(("/", "/.", "/..")) else resolved


def _fits(form, reading):
    """The plain definition, with no thought for speed."""

    @cache
    def rest(wanted, position):
        if wanted == len(form):
            return position == len(reading)
        if form[wanted] == "**":
            return any(rest(wanted + 1, later) for later in range(position, len(reading) + 1))
        return (
            position < len(reading)
            and _fits_segment(form[wanted], reading[position])
            and rest(wanted + 1, position + 1)
        )

    return rest(0, 0)


def _fits_segment(pattern, segment):
    return fnmatchcase(segment, re.sub(r"[?\[]", r"[\g<0>]", pattern)) if segment else not pattern
