"""Speculative decoding: proposers offer tokens, and one exact step verifies them."""
