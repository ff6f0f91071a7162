"""`verify --modules`: whole modules and optimisers, from PyTorch's own databases."""
