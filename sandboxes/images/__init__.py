"""Container images: where they come from, how they are kept, and how their layers are unpacked."""
