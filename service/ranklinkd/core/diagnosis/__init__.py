"""Finds out which rank holds the others up, for `ranklink why` and for time-outs."""
