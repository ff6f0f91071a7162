"""`flagreg diff`: compares the effect of two manifests, rather than their text."""
