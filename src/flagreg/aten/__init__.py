"""aten's op names and arguments, and the interfaces of vendored kernels. None needs torch."""
