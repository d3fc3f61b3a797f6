"""Tiny models and references that the tests share."""
