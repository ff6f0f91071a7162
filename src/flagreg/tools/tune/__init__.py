"""`flagreg tune`: chooses the fastest kernel that is right, and the fastest tiles."""
