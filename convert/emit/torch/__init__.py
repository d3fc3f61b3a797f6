"""The network as TorchScript."""
