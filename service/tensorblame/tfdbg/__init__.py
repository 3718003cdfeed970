"""Turns the formats of TensorFlow's debugger into events, without TensorFlow."""
