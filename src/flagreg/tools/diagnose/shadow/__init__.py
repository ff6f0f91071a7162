"""Shadow mode, which runs inside the program's processes."""
