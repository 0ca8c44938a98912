"""Reads tasks and ceilings. `keys` declares what they may hold, and `load` is the entry point."""
