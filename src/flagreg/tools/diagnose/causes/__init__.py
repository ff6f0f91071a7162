"""Varies a failing call, to find which of its properties makes it fail."""
