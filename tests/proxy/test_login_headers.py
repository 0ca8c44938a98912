"""Which headers get a real credential."""

import pytest

from tightbox.proxy.secret_injection import rewrite_headers


@pytest.mark.parametrize(
    ("name", "login", "is_swapped"),
    [
        ("X-Acme-Credentials", None, True),
        ("Cookie", None, True),
        ("Sec-WebSocket-Protocol", None, True),
        ("X-Api-Key", "Basic Z2F0ZXdheQ==", True),
        ("X-Note", "Bearer someone-elses", False),
        ("User-Agent", None, False),
        ("Idempotency-Key", None, False),
        ("X-Goog-Meta-Key", "Bearer planted", False),
        ("X-Amz-Tagging", None, False),
    ],
)
def test_a_header_that_a_host_may_keep_gets_no_real_key(name, login, is_swapped):
    headers = ((name.encode(), b"planted"), (b"Authorization", (login or "").encode()))
    (_, value), _ = rewrite_headers(headers, {b"planted": b"real"})
    assert (value == b"real") is is_swapped
