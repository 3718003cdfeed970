"""Walks the recorded dataflow back from the damage to the op that made it."""
