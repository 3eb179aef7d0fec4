"""PDF."""

import collections
import contextlib
import functools
import itertools
import re
import unicodedata
import zlib
from typing import Any

from bigbird_jax.data.formats import streams
from bigbird_jax.data.formats.prose import without_references
from bigbird_jax.data.formats.streams import UNPACKED_LIMIT, File, check_size, read_as
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.text.wrapping import is_complete, unwrap

# A scan may still hold a page number or a library's stamp as text.
WORDS_ON_A_SCAN = 40
# A legible page has this share of its characters in what could be words of any language, or, if it
# is full of code or formulas, this smaller share in English words.
LEAST_IN_WORDS, LEAST_IN_ENGLISH = 0.75, 0.15
# The most bytes that a PDF may unpack to, apart from its images.
UNPACKED_DRAWING = 80_000_000
# The lines at each end of a page that may be its running head or foot.
EDGE_LINES = 2
# PDFium puts this for a hyphen at the end of a line, and for the line's end.
SOFT_HYPHEN = "\ufffe"
# An old PDF gives only a ligature's place in its font, under one of TeX's two encodings.
LIGATURES = {
    first + i: letters
    for first in (0x1B, 0x0B)
    for i, letters in enumerate(("ff", "fi", "fl", "ffi", "ffl"))
}
# TeX draws an accent as a character before its letter.
ACCENTS = {"\u00a8": "\u0308", "\u00b4": "\u0301", "\u02dc": "\u0303", "\u02c7": "\u030c"}
_WITH_LIGATURE = re.compile(r"(?<![A-Za-z])[A-Za-z]*+(?:[\x0b-\x0f\x1b-\x1f][a-z]*+)+")
_ACCENT = re.compile(f"([{''.join(ACCENTS)}])([aeiou\u0131nczAEOU])")
_IMPRINT = re.compile(r"\d{1,4}$|Proceedings of |arXiv:\d|.*(\u00a9|\bc\u20dd) ?\d{4}")


def pdf_text(file: File, encoding: str, notes: list[str]) -> str:
    """The paragraphs, without running heads or the reference list."""
    pages = _pages(file)
    if not (written := [page for page in pages if page]):
        raise UserError(f"{file.name} is a PDF with no text, such as a scan. Run OCR on it first.")
    legible = [page for page in written if _is_legible(page)]
    if 2 * sum(map(len, legible)) < sum(map(len, written)):
        raise UserError(
            f"{file.name} is a PDF whose text is unreadable: its fonts do not say which letters "
            "they draw. Run OCR on it first."
        )
    if blank := len(pages) - len(legible):
        notes.append(
            f"Warning: {file.name}: {blank} of {len(pages)} pages have next to no readable text, "
            "and were left out. They may be scans or figures."
        )
    lines = without_references(_without_running_heads(legible), file.name, notes)
    # Lines are joined first, while their lengths still show which of them were full.
    text = unwrap(re.sub(r"(?<=\w)-\n(?=\w)", f"{SOFT_HYPHEN}\n", "\n".join(lines)))
    return _with_whole_words(text)


def _pages(file: File) -> list[str]:
    """The text of each page, which is empty for a scan."""
    import pypdfium2

    pages, size = [], 0
    with read_as("a PDF", file), streams.open_seekable(file) as stream:
        data = stream.read(UNPACKED_LIMIT + 1)
        _check_sizes(data, file.name)
        try:
            document = pypdfium2.PdfDocument(data)
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                message = f"{file.name} is a PDF with a password. Save a copy without one."
                raise UserError(message) from error
            raise
        with document:
            for page in document:
                text = _with_exponents(page.get_textpage())
                size += len(text)
                check_size(file.name, size)
                has_image = any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
                is_scan = has_image and len(text.split()) < WORDS_ON_A_SCAN
                pages.append("" if is_scan else _with_plain_letters(text))
                page.close()
    return pages


def _with_exponents(page: Any) -> str:
    """The page's text, with ^ before a small raised number. Otherwise 10 squared would be 102."""
    from pypdfium2.raw import FPDFText_GetCharIndexFromTextIndex

    def sign(gap: re.Match[str]) -> str:
        places = [FPDFText_GetCharIndexFromTextIndex(page, i) for i in (gap.end() - 1, gap.end())]
        if min(places) < 0:
            return ""
        (_, bottom, _, top), (_, next_bottom, _, next_top) = (
            page.get_charbox(place, loose=True) for place in places
        )
        height = top - bottom
        is_raised = 0.2 * height < next_bottom - bottom < height
        return "^" if is_raised and next_top - next_bottom < 0.9 * height else ""

    return re.sub(r"(?<=\d)(?=[-\u2212]?\d)", sign, page.get_text_range())


def _check_sizes(data: bytes, name: str) -> None:
    """PDFium would unpack gigabytes of a page's drawing. It leaves images packed."""
    check_size(name, len(data), UNPACKED_LIMIT)
    total = 0
    for found in re.finditer(rb"(?s)stream\r?\n(.*?)(?:endstream|\Z)", data):
        header = data[max(found.start() - 1000, 0) : found.start()].rpartition(b"endobj")[2]
        if not re.search(rb"/Subtype\s*/Image", header):
            # A stream that is packed in another way is not counted.
            with contextlib.suppress(zlib.error):
                total += len(zlib.decompressobj().decompress(found[1], UNPACKED_DRAWING + 1))
            check_size(f"{name}, unpacked,", total, UNPACKED_DRAWING)


def _with_plain_letters(text: str) -> str:
    """Ligatures as their letters, and accents on their letters."""

    def spelled(match: re.Match[str]) -> str:
        word = match[0].translate(LIGATURES)
        # A mathematical font has Greek letters in those places, and "beta x" is not "fix".
        is_word = word.lower() in _english() and (len(word) > 3 or match[0] >= "\x1b")
        return word if is_word and len(match[0]) > 1 else match[0]

    text = _WITH_LIGATURE.sub(spelled, text.replace("\r\n", "\n"))
    text = re.sub("[\ufb00-\ufb06]", lambda x: unicodedata.normalize("NFKC", x[0]), text)
    text = _ACCENT.sub(lambda x: x[2].replace("\u0131", "i") + ACCENTS[x[1]], text)
    return unicodedata.normalize("NFC", text.strip())


def _is_legible(text: str) -> bool:
    """Whether it is made of words, as the text of a font with no map to Unicode is not."""
    text = re.sub(r"(?<!\S)[-+(\[\u2212]?[\d.,%)\]]+(?!\S)|\.{3,}|(\. ){3,}", " ", text)
    size = len("".join(text.split()))
    words = re.findall(r"(?<![^\W_])[A-Za-z\u00c0-\u024f]{2,}(?![^\W_])", text)
    likely = (x for x in words if x[1:].islower() or x.isupper())
    in_words = sum(len(x) for x in likely if re.search("(?i)[aeiouy\u00e0-\u00fc]", x))
    # Scripts beyond the Latin one have their own vowels, or none.
    in_words += sum(x > "\u036f" and unicodedata.category(x)[0] in "LM" for x in text)
    if in_words >= LEAST_IN_WORDS * size:
        return True
    in_english = sum(len(x) for x in words if len(x) > 2 and x.lower() in _english())
    return in_english >= LEAST_IN_ENGLISH * size


def _without_running_heads(pages: list[str]) -> list[str]:
    """All lines, but for those at a page's edges that recur on other pages or are an imprint."""

    def pattern(line: str) -> str:
        is_sentence = is_complete(line) and len(line.split()) > 4
        return line if is_sentence else re.sub(r"\d+", "", line).strip()

    split = (page.replace(SOFT_HYPHEN, "-\n").split("\n") for page in pages)
    lines = [[" ".join(x.split()) for x in page if x.strip()] for page in split]
    edges = (set(map(pattern, page[:EDGE_LINES] + page[-EDGE_LINES:])) for page in lines)
    counts = collections.Counter(itertools.chain.from_iterable(edges))
    # Left and right pages may have different heads, and the first has none.
    often = max(2, len(pages) // 4)

    def body(page: list[str]) -> list[str]:
        inside = range(EDGE_LINES, len(page) - EDGE_LINES)
        kept = [
            line
            for i, line in enumerate(page)
            if i in inside or not (counts[pattern(line)] >= often or _IMPRINT.match(line))
        ]
        return kept or page

    return [line for page in lines for line in body(page)]


def _with_whole_words(text: str) -> str:
    """Joins each word that a line's end broke. A compound keeps its hyphen."""
    own_words = set(re.findall(r"\w+(?:-\w+)?", text.lower()))

    def whole(match: re.Match[str]) -> str:
        first, second = match.groups()
        joined, compound = first + second, f"{first}-{second}"
        if compound.lower() in own_words:
            return compound
        if joined.lower() in own_words:
            return joined
        if not (first[-1].islower() and second[0].islower()):
            return joined if joined.isupper() and joined.isalpha() else compound
        if joined.lower() in _english():
            return joined
        if second in ("and", "or", "to"):
            # As in "pre- and post-test".
            return f"{first}- {second}"
        return compound if {first.lower(), second.lower()} <= _english() else joined

    text = re.sub(rf"\b(\w+){SOFT_HYPHEN}\s(\w+)", whole, text)
    # A word that runs over three lines has a second break.
    return re.sub(rf"{SOFT_HYPHEN}\s", "", text).strip()


@functools.cache
def _english() -> set[str]:
    from spellchecker import SpellChecker

    return set(SpellChecker(language="en").word_frequency.dictionary)
