"""A file to a command: it asks, then draws the answer."""
