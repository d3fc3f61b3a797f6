"""Lowering precision: how weights are quantized, and which layers cannot take it."""
