"""The audit of the Docker backend: looking at a container from outside, and sabotaging one."""
