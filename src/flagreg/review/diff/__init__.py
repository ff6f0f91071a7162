"""`flagreg diff`: what a change does, whatever it looks like as text."""
