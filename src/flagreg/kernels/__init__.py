"""The public operations that vendored kernels serve, and the workspaces that those use."""
