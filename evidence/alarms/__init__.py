"""Delivery of alarms from trials' logs to sinks. Start reading at `dispatcher.py`."""
