"""Whether steering changed answers: comparing them, estimating the change, and holding it to a limit."""
