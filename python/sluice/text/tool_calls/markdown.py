"""Knows whether a reply is inside Markdown's code or quotation, where a call is only shown."""

import re

_FENCE = re.compile(r"\s*(?:(?:[-+*]|\d+[.)]) +)?(`{3,}+(?=[^`]*$)|~{3,})\s*(\S*).*")
_FENCE_AFTER_TEXT = re.compile(r"(?<!`)(`{3,}+)([\w+-]*)\s*$")
_BACKTICKS = re.compile("`+")
_BLOCK_QUOTE = re.compile(r"\s*>")
_INDENT = re.compile(r" {4}\s*|\s*\t\s*")
_OPEN_QUOTE = re.compile(r"""(?:^|[\s(:=])["'\u201c\u2018\u00ab]$""")
_NESTING_LANGUAGES = ("markdown", "md")  # models put fences in these without a longer one around


class Markdown:
    """The answers do not depend on how the text is cut into pieces."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._line = ""
        self._has_text = False  # before this line
        self._fence = ""
        self._nests = False
        self._depth = 0  # of the fences inside that one
        self._span = ""  # the backticks that opened inline code
        self._span_has_call = False  # if not, they may be stray, and end with the line

    def push(self, text: str) -> None:
        self._unread.append(text)

    def is_quoting(self) -> bool:
        """Ask where something like a call begins."""
        *ended, line = (self._line + "".join(self._unread)).split("\n")
        self._unread.clear()
        for whole in ended:
            self._end_line(whole)
        # Of a line that goes on, only its beginning still matters.
        in_block_quote = not self._span and bool(_BLOCK_QUOTE.match(line))
        self._line = ">" if in_block_quote else "."
        if self._fence:
            self._follow_fence(line)
            return bool(self._fence)
        if in_block_quote:
            return True
        self._follow_spans(line)
        self._span_has_call = bool(self._span)
        is_indented = self._has_text and _INDENT.fullmatch(line)
        return bool(self._span or is_indented or _OPEN_QUOTE.search(line))

    def _end_line(self, line: str) -> None:
        is_blank = not line.strip()
        self._has_text = self._has_text or not is_blank
        if self._fence:
            self._follow_fence(line)
        elif self._span_has_call:
            self._follow_spans(line)
            if is_blank and len(self._span) < 3:
                self._span = ""
        elif not _BLOCK_QUOTE.match(line):
            self._follow_spans(line)
            fence = _FENCE.fullmatch(line) or (self._span and _FENCE_AFTER_TEXT.search(line))
            if fence:
                self._fence, self._nests = fence[1], fence[2].lower() in _NESTING_LANGUAGES
            self._span = ""
        self._span_has_call = self._span_has_call and bool(self._span)

    def _follow_fence(self, line: str) -> None:
        fence = _FENCE.fullmatch(line)
        if not fence or not fence[1].startswith(self._fence):
            return
        if fence[2]:
            self._depth += self._nests
        elif self._depth:
            self._depth -= 1
        else:
            self._fence = ""

    def _follow_spans(self, line: str) -> None:
        for run in _BACKTICKS.findall(line):
            if not self._span:
                self._span = run
            elif run == self._span:
                self._span, self._span_has_call = "", False
