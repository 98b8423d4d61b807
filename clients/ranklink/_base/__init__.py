"""Helpers that hold no state: argument checks, environment variables and errors as bytes."""
