"""The Docker backend. Start reading at `launching.py`."""
