"""The Controller, its events and its policies. Text in, events out, no I/O. Standard library only."""
