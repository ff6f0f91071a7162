"""The tools that test kernels: verify, diagnose and tune."""
