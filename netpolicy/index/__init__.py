"""Narrows many rules or mocks down to the few that need to be compared."""
