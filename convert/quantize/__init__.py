"""Calibration, and rounding weights to int8 and int4."""
