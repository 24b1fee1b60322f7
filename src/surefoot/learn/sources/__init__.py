"""Where traces come from, and the corpus that holds them."""
