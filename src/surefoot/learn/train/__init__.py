"""From labels to detectors and pools."""
