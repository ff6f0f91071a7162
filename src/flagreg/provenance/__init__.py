"""Records where each folder of vendor/ came from, and checks its files against that."""
