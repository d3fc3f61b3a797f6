"""Sessions, devices and caches, behind the step interface."""
