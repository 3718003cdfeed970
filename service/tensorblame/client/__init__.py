"""The two ends that users hold: the writer and the analyzer's client. No SQL, no framework."""
