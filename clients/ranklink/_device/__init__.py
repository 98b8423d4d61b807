"""The staged path to tensors on any accelerator. Only `stager` is imported before PyTorch is."""
