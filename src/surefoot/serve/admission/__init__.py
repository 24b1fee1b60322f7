"""The queue is held in the proxy, so that the engine has none and a resume takes the place that its own leg left."""
