"""Builds an image from a Dockerfile, with no engine."""
