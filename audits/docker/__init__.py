"""Looks at a container from outside, for an audit of the Docker backend."""
