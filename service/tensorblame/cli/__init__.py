"""The commands: presentation only."""
