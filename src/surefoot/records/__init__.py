"""Files: what users hand in, and what surefoot stores."""
