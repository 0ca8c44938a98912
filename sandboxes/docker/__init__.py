"""The Docker backend. Start reading at `backend.py`, then `launch.py`."""
