"""Runs a rule table: activation, the router, its actions and its observers."""
