"""Traces and executions as NumPy tables, and the columns in which they travel and rest."""
