"""Each reader turns one format into a `Workload`, and lists what it does not understand."""
