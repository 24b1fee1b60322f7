"""Audits of steered replies: the model finishes unsteered from the first cut, and the answers are compared."""
