"""`flagreg import` and `flagreg export`: the exclusion lists that other runtimes keep."""
