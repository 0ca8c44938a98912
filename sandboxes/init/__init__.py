"""Code that runs in a sandbox's PID 1 and its children. It imports nothing once it is there."""
