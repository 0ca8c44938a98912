"""The questions differ on purpose. These cases show where."""

import pytest

from tightbox.netpolicy.secret_patterns import (
    find_secrets,
    is_secret_field,
    is_secret_name,
    secret_spans,
)

BODY = "q7Zx2LmV9bTr4KpW8nYc3HdF6sJg5AeU1oRi"
PREFIXES = """
    ghp_ gho_ ghs_ ghu_ ghr_ github_pat_ glpat- sk- sk_live_ rk_test_ whsec_ xoxb- xapp- hf_ gsk_
    xai- npm_ pypi- dckr_pat_ dop_v1_ hvs. AIza ya29. SG.
"""


@pytest.mark.parametrize(
    ("name", "as_variable", "in_text", "in_http"),
    [
        ("api_token", True, True, True),
        ("passphrase", False, True, True),
        ("db_pass", True, False, False),
        ("encryption_key", True, True, False),
        ("subscription_key", True, False, True),
        ("next_page_token", True, True, False),
        ("jwt", False, False, True),
        ("colour", False, False, False),
    ],
)
def test_a_name_is_judged_by_its_setting(name, as_variable, in_text, in_http):
    assert is_secret_name(name) is as_variable
    assert any(secret_spans(f"{name}={BODY}")) is in_text
    assert is_secret_field(name) is in_http


def test_a_doubtful_field_needs_a_long_value():
    assert [is_secret_field("key", value) for value in ("", "colour", BODY)] == [False, False, True]


@pytest.mark.parametrize("prefix", PREFIXES.split())
def test_a_prefix_is_enough_to_redact_but_not_for_a_finding(prefix):
    word = prefix + "Q." * 10
    assert list(secret_spans(f"a {word} b")) == [(2, 2 + len(word))]
    assert find_secrets(word.encode()) == []


def test_an_exact_shape_is_a_finding():
    assert [each.kind for each in find_secrets(f"ghp_{BODY}".encode())] == ["GitHub token"]
