"""The probes of the checks that read a task's configuration and files, and start no trial."""
