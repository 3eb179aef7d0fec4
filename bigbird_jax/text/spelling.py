"""Spelling out the characters that a tokenizer lacks, which it would otherwise drop."""

import functools
import re
import unicodedata
from collections.abc import Callable

from anyascii import anyascii

MARK = "[?]"
"""Stands for characters that have no spelling."""
# A text with this share of its characters behind marks is no longer the text that was written.
MUCH_UNSPELLED = 0.02

# Where Unicode's name for a sign is not what a reader would say.
USUAL = {
    "<": " less than ",
    ">": " greater than ",
    **dict.fromkeys("\u2264\u2a7d\u2266", " at most "),
    **dict.fromkeys("\u2265\u2a7e\u2267", " at least "),
    **dict.fromkeys("~\u223c\u2248\u2243", " about "),
    **dict.fromkeys("\u00b7\u22c5\u2219\u2217", "*"),
    **dict.fromkeys("\u2044\u2215", "/"),
    "\u00b1": "+/-",
    "\u00d7": " x ",
    "\u2212": "-",
    "\u2192": "->",
    "\u2206": " Delta ",
    "\u2211": " sum ",
    "\u00b0": " degrees ",
    "\u2030": " per mille ",
    "^": "**",
    "{": "(",
    "}": ")",
    "`": "'",
}
# "5 mug" would be another dose.
_MICRO = re.compile(r"[\u03bc\u00b5](?=(?:[gmlLMsAVFSWNJ]|mol|Ci|sec)\b)")
# A tokenizer that normalises these would read 10 squared as 102.
_EXPONENT = re.compile(r"(?<=\d)[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+")
_FRACTION = re.compile(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])")
# One or two Greek letters are symbols. More are a Greek word, which their names would not spell.
_GREEK_WORD = r"[\u0370-\u03ff\u1f00-\u1fff]{4,}"


class Speller:
    """Rewrites texts for a tokenizer, of which `knows` says whether it has a character."""

    def __init__(self, knows: Callable[[str], bool]) -> None:
        self._knows = functools.cache(knows)

    def spell(self, text: str) -> tuple[str, int]:
        """The text in known characters, and the number of those that became a mark."""
        text = unicodedata.normalize("NFC", text)
        if not text.isascii():
            text = _EXPONENT.sub(lambda x: f"^{anyascii(x[0])}", _FRACTION.sub(" ", text))
        if not (lacking := "".join(x for x in set(text) if not self._knows(x))):
            return text, 0
        text = _MICRO.sub(lambda mu: "micro" if mu[0] in lacking else mu[0], text)
        unspelled = 0

        def spelled(match: re.Match[str]) -> str:
            nonlocal unspelled
            if all(map(self._knows, match[0])):
                return match[0]
            spelling = _spelling(match[0]) if len(match[0]) == 1 else None
            if spelling is None or not all(map(self._knows, spelling)):
                unspelled += len(match[0])
                return MARK
            # A word is set apart from its neighbours only where they would run into it.
            start, end = match.span()
            before, after = text[start - 1 : start], text[end : end + 1]
            spelling = spelling if before.isalnum() or before in ")]" else spelling.lstrip()
            return spelling.rstrip() if after in " -.,;:)" else spelling

        text = re.sub(f"{_GREEK_WORD}|[{re.escape(lacking)}]", spelled, text)
        return re.sub(f"(?:{re.escape(MARK)}){{2,}}", MARK, text), unspelled


def _spelling(character: str) -> str | None:
    plain = unicodedata.normalize("NFKC", character)
    if plain in USUAL:
        return USUAL[plain]
    name, kind = unicodedata.name(plain[0], ""), unicodedata.category(character)
    if greek := re.match(r"GREEK (SMALL|CAPITAL) LETTER (?:FINAL )?(\w+)", name):
        letter = greek[2].lower().replace("lamda", "lambda")
        return f" {letter.title() if greek[1] == 'CAPITAL' else letter} "
    if kind in ("Sm", "Sc"):
        # The nearest ASCII sign can say the opposite: "=" for "not equal to".
        return f" {name.lower()} "
    if kind in ("Cc", "Cf") or name.startswith("COMBINING"):
        return ""
    if name.startswith(("LATIN", "MODIFIER")) or kind[0] in "PN":
        return anyascii(character) or None
    return None
