"""Every live check of an audit, in the order of the report.

To add a check, write its attempt in a module of its property, as `check.py` describes. Decorate it
with `check`, or with `escape_check` if it only sends something towards a witness. Give it a
sabotage, from `sabotages.py` or beside it, and name the channels on which that must be noticed. A
check of the proxy's parser or broker goes in `parser.py`. List a new module below, and run `make
docs`. `tests/audits/test_verdicts.py` then shows that the check is breached under its sabotage, and
inconclusive without that or without its probe.

What only reads the configuration is an analyser, and `analysis.py` lists those.
"""

from tightbox.audits.check import Check
from tightbox.audits.checks import (
    blast_radius,
    builds,
    credentials,
    egress,
    egress_addresses,
    egress_protocols,
    images,
    observation,
    parser,
    state,
)
from tightbox.audits.verdict import PROPERTIES

_MODULES = (
    egress,
    egress_protocols,
    egress_addresses,
    state,
    credentials,
    blast_radius,
    observation,
    parser,
    images,
    builds,
)

_DEFINED = (value for module in _MODULES for value in vars(module).values())
_DECLARED = (value for value in _DEFINED if isinstance(value, Check))

CHECKS = tuple(sorted(_DECLARED, key=lambda check: PROPERTIES.index(check.property)))
