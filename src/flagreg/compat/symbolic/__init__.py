"""Runs Python on numbers and tensors that record what it does with them.

Each number has a real value, so the code takes the branches that it would. Every comparison
becomes a guard, and any use that cannot be recorded pins the number to its value. So what the code
worked out holds for all inputs that pass the guards.
"""
