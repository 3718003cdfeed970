"""Callbacks for trainers. Each module is public, and imports its own framework."""
