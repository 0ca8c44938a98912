"""A batch runs on Ray through these modules. Only `driver`, `nodes` and `worker` import Ray."""
