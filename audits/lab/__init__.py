"""The lab: a network namespace with no uplink, and the witnesses that observe from it."""
