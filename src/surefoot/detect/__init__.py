"""Finding recheck onsets and candidate answers in a thought."""
