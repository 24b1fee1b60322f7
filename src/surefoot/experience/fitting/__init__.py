"""What is fitted to a pool: the regression, and the test of familiarity."""
