"""Runs a user's program with something in front of each kernel, and hears what that finds."""
