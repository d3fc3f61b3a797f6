"""The standard layout, as ONNX or TorchScript: a KV cache that grows by concatenation."""
