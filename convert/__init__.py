"""Checkpoint in, bundle out. `convert.pipeline.convert` is the whole job."""
