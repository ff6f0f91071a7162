"""Manifests: their models, how they are read and merged, and where each entry came from."""
