"""`flagreg diagnose`: names the ops that break a program."""
