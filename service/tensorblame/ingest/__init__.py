"""The one way in: validate a batch, append it to the log, project it."""
