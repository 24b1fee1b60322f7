"""Compare methods on recorded thoughts, with no model."""
