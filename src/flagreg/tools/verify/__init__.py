"""`flagreg verify`: tests each routed op on generated samples."""
