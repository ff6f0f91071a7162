"""Keeps on the device a call that the provider's kernel cannot take. Each remedy has a module."""
