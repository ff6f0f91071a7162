"""Digests of kernels: of a function's source, and of the library's code that it reaches.

They are worked out from source text alone, so no interpreter, device or other package affects them.
"""
