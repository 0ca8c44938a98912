"""Hosts, authorities and URLs. An input is two texts, one on each line."""

import re
import socket
from contextlib import suppress
from ipaddress import ip_address

from tightbox.netpolicy.addresses import destination_of
from tightbox.netpolicy.index.entries import indexed
from tightbox.netpolicy.names import (
    BadName,
    HostPattern,
    is_address,
    join_authority,
    normalise_host,
    split_authority,
)
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.sinks import BadAddress, SinkKind, check_url
from tightbox.netpolicy.urls import BadUrl, endpoint_for, request_for

WORDS = [
    *rb". .. *. xn-- - _ 0x 0 255 :: ::ffff: [ ] % %eth0 @ :0 :65536 :// \ / # ?".split(),
    *(
        each.encode()
        for each in "\u3002\uff0e\u00ad\u200d\u00df\u0130\u212a\uff11\u05d0\u0301\u2488"
    ),
    b"a" * 63,
]


def seeds():
    pairs = [
        ("Shop.Test.", "*.test"),
        ("b\u00fccher.test", "xn--bcher-kva.test"),
        ("\uff41.\u05d0\u05d1.test", "*.xn--4dbc.test"),
        ("192.0.2.7:8443", "192.0.2.7"),
        ("192.0.2.7", "*.2.7"),
        ("[::ffff:192.0.2.7]", "192.0.2.7"),
        ("[2001:db8::1]:443", "2001:DB8:0::1"),
        ("https://user@a.shop.test:8443/a?b#c", "*.shop.test"),
        ("tls://logs.test:6514", "logs.test"),
    ]
    return ["\n".join(pair).encode() for pair in pairs]


def check(data):
    text, _, other = data.decode(errors="surrogateescape").partition("\n")
    hosts = set()
    with suppress(BadName):
        hosts.add(normalise_host(text))
    with suppress(BadName):
        hosts.add(split_authority(text)[0])
    with suppress(BadUrl):
        hosts.add(endpoint_for(text)[0])
    with suppress(BadUrl):
        request = request_for("GET", text)
        assert Policy().judge(request).denied
        hosts.add(request.host)
    for kind in SinkKind:
        with suppress(BadAddress):
            check_url(kind, text)
    for host in hosts:
        _has_one_spelling(host)
        _is_an_address_exactly_if_the_system_thinks_so(host)
    try:
        pattern = HostPattern.parse(other)
    except BadName:
        return
    assert HostPattern.parse(str(pattern)) == pattern
    for host in hosts:
        assert indexed([Rule(pattern)]).names(host) == pattern.matches(host)
        assert pattern.overlaps(HostPattern(host)) == pattern.matches(host)


def _has_one_spelling(host):
    assert re.fullmatch(r"[a-z0-9_.:-]{1,253}", host)
    assert normalise_host(host) == normalise_host(host.upper()) == host
    assert split_authority(join_authority(host, 8443)) == (host, 8443)
    if ":" not in host:
        assert normalise_host(f"{host}.") == host


def _is_an_address_exactly_if_the_system_thinks_so(host):
    try:
        packed = socket.inet_pton(socket.AF_INET6, host) if ":" in host else socket.inet_aton(host)
    except OSError:
        assert not is_address(host)
    else:
        assert is_address(host)
        assert ip_address(host).packed == packed
        assert destination_of(destination_of(host)) == destination_of(host)
