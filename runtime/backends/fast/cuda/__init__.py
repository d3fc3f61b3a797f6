"""The fast layout on CUDA."""
