"""Adapters for the private APIs of torch, Triton and the GPU runtimes."""
