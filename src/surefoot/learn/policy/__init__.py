"""Fit and calibrate the default policy on recorded thoughts."""
