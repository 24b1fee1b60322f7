"""Making detectors and pools from labelled traces. Needs the `train` extra."""
