"""Turns a running program into events, and never harms it."""
