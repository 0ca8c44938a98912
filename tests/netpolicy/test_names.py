from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightbox.netpolicy.names import (
    BadName,
    HostPattern,
    is_address,
    normalise_host,
    split_authority,
)

labels = st.from_regex(r"[a-w][a-z0-9_]{0,8}", fullmatch=True)
names = st.lists(labels, min_size=1, max_size=4).map(".".join)
# Few labels, so that generated patterns often meet.
crowded_names = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3).map(".".join)
patterns = st.builds(HostPattern, crowded_names, st.booleans())
near_names = st.text("aZxn-0179._:[]%üß\u3002\uff11\u00ad\u200d", max_size=16) | st.text()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("Example.COM.", "example.com"),
        ("_dmarc.a_b.test", "_dmarc.a_b.test"),
        ("BÜCHER.test", "xn--bcher-kva.test"),
        ("bu\u0308cher.test", "xn--bcher-kva.test"),
        ("XN--BCHER-KVA.test", "xn--bcher-kva.test"),
        ("_x.faß.test", "_x.xn--fa-hia.test"),
        ("sh\u00adop\u3002test\u3002", "shop.test"),
        ("r3---sn.test", "r3---sn.test"),
        ("192.0.2.1.", "192.0.2.1"),
        ("\uff11.2.3.4", "1.2.3.4"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
    ],
)
def test_each_spelling_gives_the_one_form(typed, expected):
    assert normalise_host(typed) == expected


@pytest.mark.parametrize(
    "typed",
    [
        *("", ".", "a..test", ".a.test", "a.test..", "a b.test", "a.test\n", "a.test\0.b.test"),
        *("a/b.test", "a%2e.test", "*.test", "a.test:80", "[a.test]", "fe80::1%eth0"),
        *("0x7f.1", "2130706433", "127.1", "010.0.0.1", "0x7f000001", "1.2.3.256", "a.0x"),
        *("xn--.test", "xn--a.test", "xn--shop-.test", "a\uff0fb.test", "\ud800.test"),
        *("a" * 64 + ".test", "a." * 126 + "test"),
    ],
)
def test_what_is_no_host_is_refused(typed):
    with pytest.raises(BadName):
        normalise_host(typed)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("A.test", ("a.test", None)),
        ("a.test.:8443", ("a.test", 8443)),
        ("a.test:", ("a.test", None)),
        ("[2001:db8::1]:443", ("2001:db8::1", 443)),
        ("[2001:db8::1]", ("2001:db8::1", None)),
        ("2001:db8::1:443", ("2001:db8::1:443", None)),
    ],
)
def test_an_authority_splits(typed, expected):
    assert split_authority(typed) == expected


@pytest.mark.parametrize("typed", ["u@a.test", "a.test:0", "a.test:65536", "a.test:+80", ":80"])
def test_a_bad_authority_is_refused(typed):
    with pytest.raises(BadName):
        split_authority(typed)


def test_a_wildcard_covers_only_names_beneath_the_domain():
    pattern = HostPattern.parse("*.Shop.test.")
    hosts = ["shop.test", "a.shop.test", "a.b.shop.test", "myshop.test", "a.shop.test.evil.test"]
    assert str(pattern) == "*.shop.test"
    assert list(filter(pattern.matches, hosts)) == ["a.shop.test", "a.b.shop.test"]


@given(near_names)
def test_any_text_is_refused_or_reaches_a_fixed_point(text):
    try:
        host = normalise_host(text)
    except BadName:
        return
    assert normalise_host(host) == host == host.lower()
    assert host.isascii()
    if is_address(host):
        assert str(ip_address(host)) == host


@given(names, st.randoms(use_true_random=False), st.sampled_from(["", ".", "\u3002"]))
def test_case_width_and_a_final_dot_change_nothing(name, random, ending):
    spelt = "".join(random.choice([c, c.upper(), chr(ord(c) + 0xFEE0)]) for c in name)
    assert normalise_host(spelt + ending) == name


@given(st.lists(st.integers(0, 2**32), min_size=1, max_size=4), st.sampled_from(["d", "#x", "04o"]))
def test_numbers_never_make_a_name(numbers, style):
    try:
        host = normalise_host(".".join(format(number, style) for number in numbers))
    except BadName:
        return
    assert ip_address(host).packed == bytes(numbers)


@given(patterns, patterns)
def test_patterns_overlap_exactly_when_a_host_matches_both(one, other):
    hosts = [prefix + pattern.name for pattern in (one, other) for prefix in ("", "z.")]
    assert one.overlaps(other) == any(one.matches(h) and other.matches(h) for h in hosts)
