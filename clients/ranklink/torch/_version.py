"""The installed PyTorch's major and minor version."""

import torch

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
