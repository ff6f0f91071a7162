"""The rule table, and what it is built from: conditions, envelopes and inventories."""
