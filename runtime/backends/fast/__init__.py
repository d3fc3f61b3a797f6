"""The fast layout: a KV cache that the graphs write in place."""
