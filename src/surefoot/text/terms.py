"""The tokenizer behind every stored hash. Changing what it returns means a new NAME, since pools keep no text."""

import re
from functools import lru_cache
from zlib import crc32

NAME = "maths-crc32-1"
KIND, WORD, QUANTITY = 3, 1, 2
LEFT_OUT = (0, WORD, QUANTITY, KIND)
"""For each kind, the hash that counts the terms which a pool has left out."""

# Unlike the usual search tokenizers, this keeps single digits, variables, operators and "but", "no" and "not".
_TERM = re.compile(r"\\[a-z]+|[a-z]+(?:'[a-z]+)?|[0-9]+(?:\.[0-9]+)?|[^\s{}]")


def terms(text: str) -> list[str]:
    """Lower-case words, LaTeX commands, numbers, and every other visible character on its own."""
    return _TERM.findall(text.lower().replace("’", "'"))


def hashed(found: list[str]) -> list[int]:
    """32 bits a term. The lowest two hold its kind, so that a pool without text still knows words from numbers."""
    return list(map(_hash, found))


@lru_cache(maxsize=1 << 14)
def _hash(term: str) -> int:
    quantity = term[0] in "0123456789=+^×÷" or (term[0] == "\\" and len(term) > 1)
    kind = QUANTITY if quantity else WORD if term[0].isalpha() else 0
    return crc32(term.encode(errors="replace")) & ~KIND | kind


def phrases(text: str) -> list[int]:
    """Hashed 1- and 2-grams, with every number alike."""
    return ngrams([b"0" if term[0].isdigit() else term.encode(errors="replace") for term in terms(text)], 2, 0)


def ngrams(shaped: list[bytes], longest: int, salt: int) -> list[int]:
    """Hashes of the 1- to `longest`-grams, with the start and end marked. Each `salt` gives its own set."""
    marked = [b" ^", *[b" " + word for word in shaped], b" $"]
    level = [crc32(word, salt) for word in marked]
    found = level[1:-1]
    for n in range(1, longest):
        level = list(map(crc32, marked[n:], level))
        found += level
    return found
