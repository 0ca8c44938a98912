"""Reads Compose files, and turns one into a task."""
