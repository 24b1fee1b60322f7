"""The proxy. docs/architecture.md follows one request through it."""
