"""Learns conditions from failing calls, and writes them into a manifest."""
