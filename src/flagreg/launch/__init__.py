"""`flagreg run`: activation inside programs that know nothing of flagreg."""
