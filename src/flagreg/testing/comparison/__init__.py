"""Runs a call on the reference and on a kernel, and says how the two differ."""
