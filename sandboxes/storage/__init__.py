"""Takes room on disk for what a native sandbox writes, and gives it back."""
