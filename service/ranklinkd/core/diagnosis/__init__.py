"""Finds out which rank holds the others up."""
