"""The pages. They read through the Analyzer alone."""
