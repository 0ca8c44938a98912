"""The native backend: a sandbox made of Linux namespaces."""
