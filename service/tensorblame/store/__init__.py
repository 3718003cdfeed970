"""The log and its projections: the only place that knows SQL."""
