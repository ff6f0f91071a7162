"""Runs a user's program with an observer on each kernel call, and collects its records."""
