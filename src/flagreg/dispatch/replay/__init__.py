"""Traces the allocations and launches of a kernel's Python, and replays them for later calls.

Most of a small call goes on working out the same allocations and launches as last time.
"""
