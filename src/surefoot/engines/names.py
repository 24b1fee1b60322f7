"""Whether two names are of one model, which a hub, an Ollama tag and a GGUF file each spell in their own way."""

import re

_FORMAT = re.compile(
    r"(?<![a-z0-9])(?:(?:ud-)?i?q\d(?:_[a-z0-9]{1,3})*|(?:b?f|fp|mxfp|nvfp|int)\d+|w\d+a\d+|\d+bit|\d{5}-of-\d{5}"
    r"|gguf|awq|gptq|bnb|mlx|latest)(?![a-z0-9])"
)
_SIZE = re.compile(r"a?[0-9.]+[bm]")


def same_model(first: str, second: str) -> bool:
    """The owner and the quantisation don't count. One of the names may leave out the size, but nothing else."""
    one, other = (_bare(name) for name in (first, second))
    # A file's name may start with the owner's, as in Qwen_Qwen3-8B.gguf.
    return any(_alike(*pair) for pair in ((one, other), (one.partition("_")[2], other), (one, other.partition("_")[2])))


def _bare(name: str) -> str:
    last = re.split(r"[/\\]|--", name.lower().rstrip("/\\"))[-1]
    return _FORMAT.sub("", last).strip("-_.:") or last


def _alike(one: str, other: str) -> bool:
    words = [[word for each in re.split(r"[-_: ]", name) if (word := each.strip("."))] for name in (one, other)]
    sizes = [list(filter(_SIZE.fullmatch, each))[:1] for each in words]
    rest = ["".join(word for word in each if not _SIZE.fullmatch(word)) for each in words]
    return all(words) and rest[0] == rest[1] and (not all(sizes) or sizes[0] == sizes[1])
