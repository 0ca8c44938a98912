"""The short cut for plain data passes only what a whole search finds clean without decoding."""

import random

from tests.netpolicy.scanner.test_scanner import PLANTED, TOKEN
from tests.netpolicy.scanner.wrapping import WRAPPERS, filler, wrap_in
from tightbox.netpolicy.scanner.needles import PieceIndex
from tightbox.netpolicy.scanner.search import Search, is_plainly_clean


def test_it_agrees_with_a_search():
    rng, index, passed = random.Random(1), PieceIndex(PLANTED.values()), 0
    wrapped = [wrap_in(rng, TOKEN.encode(), [name]).data for name in list(WRAPPERS) * 5]
    parts = [data[(at := rng.randrange(len(data))) : at + 40] for data in wrapped * 4]
    for data in (*wrapped, *parts, *(filler(rng) + b"/" for _ in range(100))):
        search = Search(index)
        search.feed(data)
        search.close()
        if is_plainly_clean(index, data):
            assert not (search.findings or search.unreadable or search.has_decoded), data
            passed += 1
    assert passed > 100
