"""Comparing a bundle with eager transformers."""
