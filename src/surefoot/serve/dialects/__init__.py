"""How each engine renders a chat, counts tokens, and goes on from an unfinished thought."""
