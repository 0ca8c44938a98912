"""From the events of trials to a task that a person can review. Events are hostile text."""
