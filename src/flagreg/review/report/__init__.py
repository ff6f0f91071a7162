"""`flagreg report`: where some manifests stand, as one page."""
