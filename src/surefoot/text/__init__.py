"""Reading model output as it streams: thinking and answer, sentences, terms. Standard library only."""
