"""What became of each request: the log, the record, the metrics, and the savings that they add up to."""
