"""A PyTorch device that is made from a vendor's runtime library."""
