"""Decoding strategies, and the logits processors that they apply."""
