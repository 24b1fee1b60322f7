"""Deciding and steering, with no I/O and no clock: the Controller, policies, and the state machine of one reply."""
