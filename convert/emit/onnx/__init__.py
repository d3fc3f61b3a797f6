"""The network as ONNX graphs, in the fast and the standard layout."""
