"""One run of a task: its sandbox, its proxy session and its evidence, from start to seal."""
