"""`flagreg warm`: compiles and tunes a program's kernels ahead of time."""
