"""Finds planted credentials in what a sandbox sends, and keeps them out of what is logged."""
