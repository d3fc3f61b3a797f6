"""`Ops` for ONNX and for torch, and the files that they write."""
