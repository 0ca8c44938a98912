import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tightbox.evidence.secret_patterns import _PATTERNS


@pytest.mark.parametrize(("signs", "pattern"), _PATTERNS, ids=range(len(_PATTERNS)))
@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_no_match_lacks_all_of_its_patterns_signs(signs, pattern, data):
    # Hypothesis knows no possessive repeats. Without them a pattern only matches more.
    wider = re.sub(r"(?<=[*+?}])\+", "", pattern)
    text = data.draw(st.from_regex(wider, alphabet=st.characters(codec="ascii")))
    assert any(sign in text for sign in signs)
