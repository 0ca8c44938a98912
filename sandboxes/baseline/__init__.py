"""What a trial starts from: an operating system, the workspace and the result of `setup`."""
