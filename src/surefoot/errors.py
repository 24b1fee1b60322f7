"""Errors whose message is one sentence, fit to show to the user."""


class SurefootError(Exception):
    """Bad input or settings. The base of every error that surefoot raises on purpose."""


class EngineError(SurefootError):
    """The engine could not be reached, refused a request, or broke off its reply."""
