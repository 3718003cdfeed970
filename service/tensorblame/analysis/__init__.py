"""Answers questions from what is stored. No gRPC and no rendering."""
