"""`flagreg record`: keeps a program's calls, for verify to use as samples."""
