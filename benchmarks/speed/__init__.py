"""`make bench`: each row of docs/project/performance.md, measured beside its peer."""
