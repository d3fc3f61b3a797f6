"""Work that takes several requests."""
