"""For tests of what older releases of PyTorch lack, on Gloo too."""

from ranklink.torch._version import VERSION


def since(*version):
    """With an older PyTorch, the test does not exist."""
    return lambda test: test if version <= VERSION else None
