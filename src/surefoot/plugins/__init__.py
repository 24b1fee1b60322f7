"""Logits processors, which steer inside an engine by forcing tokens."""
