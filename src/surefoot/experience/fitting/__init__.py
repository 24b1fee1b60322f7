"""What is fitted to a pool: the regression, the test of familiarity, and the thresholds for a risk."""
