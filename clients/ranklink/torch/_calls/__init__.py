"""What each of PyTorch's calls means: its options, its tensors, and the steps that it becomes."""
