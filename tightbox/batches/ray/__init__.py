"""A batch on Ray. Only `roster`, `runner` and `node` use Ray itself."""
