import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightbox.netpolicy.paths import (
    BadPath,
    PathPattern,
    covers_every_reading,
    covers_some_reading,
    normalise_path,
    path_readings,
)

PIECES = ["/", "/", "/", "a", "v1", "admin", ".", "..", "%2e", "%2f", "%5c", "\\", ";x", "%252e"]
odd_paths = st.lists(st.sampled_from(PIECES), max_size=8).map(lambda parts: "/" + "".join(parts))


def tidy(path):
    return posixpath.normpath("/" + path.lstrip("/"))


# Written with the standard library, as a second opinion on how servers read a path.
SERVERS = [
    tidy,
    lambda path: tidy(unquote(path)),
    lambda path: unquote(tidy(path)),
    lambda path: tidy(unquote(unquote(path))),
    lambda path: tidy(unquote(path).replace("\\", "/")),
    lambda path: tidy(unquote(re.sub(";[^/]*", "", path))),
]


def allows(pattern, target):
    return covers_every_reading([PathPattern.parse(pattern)], path_readings(target))


def denies(pattern, target):
    return covers_some_reading([PathPattern.parse(pattern)], path_readings(target))


@pytest.mark.parametrize(
    ("pattern", "target", "expected"),
    [
        ("/v1/*", "/v1/a?b=/c", True),
        ("/v1/*", "/v1/a/b", False),
        ("/v1/*", "/v1/", False),
        ("/v1/*", "/v1/a%2fb", False),
        ("/v1/**", "/v1", True),
        ("/v1/**", "/v1/a//b;c/", True),
        ("/v1/**", "/v10", False),
        ("/v1/**", "/V1/a", False),
        ("/v1", "/v1/", False),
        ("/**/*.whl", "/a/b/c.whl", True),
        ("/**/*.whl", "/secret%3f.whl", False),
        ("/**/*.whl", "/secret;.whl", False),
        ("/café", "/caf%C3%A9", True),
        ("/**", "/@scope%2fname", True),
        ("/@scope%2fname", "/%40scope%2Fname", True),
    ],
)
def test_what_an_allow_pattern_covers(pattern, target, expected):
    assert allows(pattern, target) is expected


@pytest.mark.parametrize(
    "escape", ["../", "%2e%2e/", "..%2f", "..\\", "..%5c", "..;/", "%252e%252e/", "..%20/"]
)
def test_no_spelling_climbs_out_of_an_allowed_folder(escape):
    assert not allows("/v1/**", f"/v1/{escape}admin")
    assert not allows("/v1/**", f"/admin/{escape}v1/a")


@pytest.mark.parametrize(
    "target",
    [
        *("/v1/admin/", "/V1/ADMIN", "/v1//admin", "/v1/./admin", "/v1/x/../admin", "/v1/%61dmin"),
        *("/v1%2fadmin", "/v1\\admin", "/v1;a/admin;b", "/v1/%2561dmin", "/v1/admin#x"),
        *("/v1/admin%3fx", "//host/v1/admin", "/v1/admin.", "/v1/a%2fb/%2e%2e/admin"),
    ],
)
def test_no_spelling_gets_past_a_deny_pattern(target):
    assert denies("/v1/admin", target)


def test_a_deny_pattern_overlooks_how_an_accent_is_composed():
    assert denies("/café", "/cafe%CC%81")


@pytest.mark.parametrize("target", ["/v1/administrator", "/v1/a?next=/v1/admin", "/v2/admin"])
def test_a_deny_pattern_leaves_other_paths_alone(target):
    assert not denies("/v1/admin/**", target)


@pytest.mark.parametrize(
    "target",
    ["a", "/a%00", "/ad%09min", "/%c0%ae", "/%u002e", "/%" + "25" * 500, "/a" * 40_000],
    ids=lambda target: target[:12],
)
def test_a_path_that_cannot_be_read_safely_is_refused(target):
    with pytest.raises(BadPath):
        path_readings(target)


@pytest.mark.parametrize("text", ["v1", "/a?b", "/a**", "/a/../b", "/a//b", "/a;b", "/%2A"])
def test_a_pattern_with_no_clear_meaning_is_refused(text):
    with pytest.raises(BadPath):
        PathPattern.parse(text)


@pytest.mark.timeout(10)
def test_wildcards_do_not_backtrack_without_bound():
    assert not allows("/**/a" * 20 + "/b", "/a" * 5000)
    assert not allows("/" + "*a" * 20 + "*b*", "/" + "a" * 10_000)


@given(odd_paths)
def test_the_usual_reading_agrees_with_the_standard_library(path):
    assert (normalise_path(path).rstrip("/") or "/") == tidy(unquote(path))


@settings(max_examples=500)
@given(odd_paths, st.sampled_from(["", "/v1", "/v1/admin"]), st.sampled_from(SERVERS))
def test_no_server_reads_a_path_in_a_way_that_was_not_judged(tail, head, server):
    served = server(head + tail) + "/"
    assert served.startswith("/v1/") or not allows("/v1/**", head + tail)
    assert denies("/v1/admin/**", head + tail) or not served.startswith("/v1/admin/")


@given(st.text().map("/".__add__))
def test_any_text_is_refused_or_has_its_plain_reading(target):
    try:
        readings = path_readings(target)
    except BadPath:
        return
    segments = target.partition("?")[0].split("/")[1:]
    assert tuple(unquote(part, errors="surrogateescape") for part in segments) in readings


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(["a", "b", "*", "**", "a*", "*b", "a*b*a"]), min_size=1, max_size=5),
    st.lists(st.sampled_from(["a", "b", "ab", "aba"]), min_size=1, max_size=6),
)
def test_matching_agrees_with_a_regular_expression(pattern, path):
    expression = "".join(
        "(/[^/]+)*" if part == "**" else "/" + part.replace("*", "[^/]*") for part in pattern
    )
    target = "/" + "/".join(path)
    assert allows("/" + "/".join(pattern), target) == bool(re.fullmatch(expression, target))
