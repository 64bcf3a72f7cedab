"""Stop strings."""

from collections.abc import Sequence


class StopScanner:
    """Passes text through until a stop string appears, and never shows a part of one.

    The stop that ends first wins, and of those the longest, so it does not matter how the text is
    cut into pieces.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        if self.matched is not None:
            return ""
        text = self._held + piece
        matches = [
            (start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        start = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """The end of the text, which looked like the beginning of a stop."""
        return self._held

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
