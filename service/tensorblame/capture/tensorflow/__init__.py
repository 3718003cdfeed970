"""Capture for TensorFlow 2 and Keras."""
