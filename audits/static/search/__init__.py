"""Reads every file that a workload is given, once, and keeps notes that the analysers judge."""
