"""The default policy: an estimate that a thought has settled what was asked, and the ending that goes by it."""
