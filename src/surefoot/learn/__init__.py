"""From a model's rollouts to labels, and from labels to pools, detectors and figures."""
