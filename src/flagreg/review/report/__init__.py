"""`flagreg report`: one page with every op's status under each manifest."""
