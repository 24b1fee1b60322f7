"""The upstreams: their health and models, which one a request goes to, and what a cut costs there."""
