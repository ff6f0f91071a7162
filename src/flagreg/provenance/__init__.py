"""Where each folder of vendor/ came from, and whether its files are still the recorded ones."""
