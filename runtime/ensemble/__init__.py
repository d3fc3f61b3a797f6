"""Several models behind one step interface."""
