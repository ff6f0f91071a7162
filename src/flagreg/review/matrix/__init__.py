"""The support matrix: where each of PyTorch's ops runs, in each dtype."""
