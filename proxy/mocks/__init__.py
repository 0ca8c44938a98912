"""Serves a trial's mocks, replays and faults, and records its exchanges."""
