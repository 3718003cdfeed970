"""What becomes of a stored run: pruning, deletion, export and restoring."""
