"""Driving a Controller over an engine."""
