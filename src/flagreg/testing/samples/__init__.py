"""The calls that an op is tested with: recorded from OpInfo, then varied by kind."""
