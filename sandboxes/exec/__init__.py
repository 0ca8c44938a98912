"""Runs commands in a sandbox, and collects their output."""
