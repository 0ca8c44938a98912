"""What trials did, read from their folders, as one page or one JSON document."""
