"""Sessions, devices and KV caches, behind the step interface."""
