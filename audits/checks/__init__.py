"""The checks, in the order of their properties. To add a module of them, list it here."""

from tightbox.audits.checks import (
    blast_radius,
    blast_radius_kernel,
    blast_radius_limits,
    ceiling,
    configuration,
    credentials,
    credentials_channels,
    credentials_real,
    egress,
    egress_addresses,
    egress_neighbours,
    egress_packets,
    egress_protocols,
    egress_rules,
    observation,
    state,
)
from tightbox.audits.verdict import PROPERTIES

_MODULES = (
    egress,
    egress_rules,
    egress_packets,
    egress_protocols,
    egress_addresses,
    egress_neighbours,
    state,
    credentials,
    credentials_channels,
    credentials_real,
    blast_radius,
    blast_radius_kernel,
    blast_radius_limits,
    observation,
    ceiling,
    configuration,
)

CHECKS = tuple(
    sorted(
        (check for module in _MODULES for check in module.CHECKS),
        key=lambda check: PROPERTIES.index(check.property),
    )
)
