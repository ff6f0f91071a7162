"""Turns a plan into patches and registrations in a running process."""
