"""The checks of `ranklink doctor`."""
