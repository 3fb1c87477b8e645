"""Scores rows that are held in memory, and returns them in the kind that they came in."""
