"""Read answers out of responses and labels, in time that is linear in their length.

Grading processes load this package by its path to spare themselves torch, so it imports nothing else of ours.
"""
