"""Parts of a sandbox or a proxy with one protection taken out, which run in those processes.

A `Sabotage` puts them into a trial. The shared ones are in `checks/sabotages.py`.
"""
