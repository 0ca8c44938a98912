"""Answers from mocks and recordings, and faults. Imported only for a trial that has them."""
