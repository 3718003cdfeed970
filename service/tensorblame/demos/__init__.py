"""The scripts that `tensorblame demo` traces. Each has one fault, of a kind that is common."""
