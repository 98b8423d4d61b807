"""The process group that PyTorch calls, and how one is made and ended."""
