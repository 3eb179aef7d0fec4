"""What the readers of documents share: tidy paragraphs, with no reference list."""

import re

from bigbird_jax.text.wrapping import is_complete

_NUMBER = r"(?:[\dIVX]+\.? )?"
_REFERENCES = re.compile(
    rf"{_NUMBER}(references( cited| and notes)?|bibliography|(literature|works) cited):?", re.I
)
# The heading of a section that follows the references.
_LATER_SECTION = re.compile(
    r"((?i:appendi|supplement|(online |materials and )?methods$)|A\.? [A-Z][a-z]+)[^,.]{0,60}$"
)
_YEAR = re.compile(r"\b(1[89]|20)\d\d[a-z]?\b")
# Each entry of a reference list has a year, so this many characters without one are past its end.
LONGEST_ENTRY = 1000
# What is left of "as shown [1, 2]." once its citations are gone.
_CITATION_GAP = re.compile(r" ?[\[(]\0[\0,;\u2013 -]*[\])]| ?\0(?:[,;\u2013 -]{0,3}\0)*")
CITATION = "\0"
"""Stands where a numbered citation was, until `paragraphs` closes the gap."""


def paragraphs(text: str) -> list[str]:
    """The text's lines that hold anything, with single spaces."""
    lines = (_CITATION_GAP.sub("", " ".join(line.split())).strip() for line in text.split("\n"))
    return [line for line in lines if line]


def grouped(term: str) -> str:
    """Part of a formula, in brackets unless it is one number or name."""
    term = term.strip()
    return term if re.fullmatch(r"[-\u2212+]?[\w.]*", term) else f"({term})"


def without_references(lines: list[str], name: str, notes: list[str]) -> list[str]:
    """The lines but for the list under the last heading such as "References"."""
    headings = [i for i, line in enumerate(lines) if _REFERENCES.fullmatch(line)]
    if not headings:
        return lines
    start = end = headings[-1]
    since_year = 0
    for i in range(start + 1, len(lines)):
        has_year = bool(_YEAR.search(lines[i]))
        since_year = 0 if has_year else since_year + len(lines[i])
        if since_year > LONGEST_ENTRY:
            break
        if not has_year and _LATER_SECTION.match(lines[i]) and is_complete(lines[i - 1]):
            end = i - 1
            break
        end = i if has_year else end
    else:
        end = len(lines) - 1
    listed = " ".join(lines[start + 1 : end + 1])
    has_few_years = len(listed) >= len(_YEAR.findall(listed)) * LONGEST_ENTRY / 2
    if has_few_years or len(listed) > 10 * sum(map(len, lines[:start])):
        # The heading is a section's subject, or a line of the contents with the paper after it.
        return lines
    notes.append(f"{name}: {len(listed.split()):,} words under {lines[start]!r} were left out.")
    return lines[:start] + lines[end + 1 :]
