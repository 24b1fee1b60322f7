"""Find a client's stop strings in an answer as it streams."""

from surefoot.text.splitter import unfinished


class Stops:
    def __init__(self, strings: tuple[str, ...]) -> None:
        self._strings = strings
        self._held = ""
        self.hit: str | None = None

    def feed(self, text: str) -> str:
        """What can be released: nothing from the first stop string on, nor what may be the start of one."""
        if self.hit is not None:
            return ""
        text = self._held + text
        # The one that is complete first, which is what an engine sees, a token at a time.
        found = [(at + len(stop), at, stop) for stop in self._strings if (at := text.find(stop)) >= 0]
        if found:
            _, end, self.hit = min(found)
            self._held = ""
        else:
            end = unfinished(text, self._strings)
            self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
