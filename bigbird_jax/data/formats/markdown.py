"""Markdown."""

import re

import markdown_it
from markdown_it.token import Token

from bigbird_jax.data.formats.prose import without_references
from bigbird_jax.data.formats.streams import File, whole_text

HTML_TAG = re.compile(
    r"</?(a|b|i|p|u|em|br|hr|div|span|img|su[bp]|h[1-6]|[uo]l|li|t[dhr]|table|strong|center|details|"
    r"summary|figure|figcaption)(\s+[\w-]+=[^<>]*)?\s*/?>"
)
# Front matter has a setting, or more of one, on each line. A paragraph between two rules has not.
FRONT_MATTER = re.compile(r"\A---\n[\w-]+:.*\n(?:(?:[\w-]+:.*|[ \t#].*|- .*|)\n)*?(---|\.\.\.)\n")
# Pandoc's rule, which tells a formula from two prices, or a product such as 2*3.
FORMULA = re.compile(r"\$(?! )[^$\n]+(?<! )\$(?!\d)|(?<=\d)\*(?=\d)")
NOT_PROSE = re.compile(r"<!--(?:(?!<!--).)*?-->|<(script|style)\b(?:(?!<\1).)*?</\1>", re.DOTALL)
SEPARATING_TAGS = {"br", "hr", "p", "li", "td", "th"}
EXPONENT = re.compile(r"<sup>(?=[-\u2212+]?\d)")
# The parser would take "[^1]: Sic" or "[Note]: important" for a link's address, and drop it.
FOOTNOTE_LABEL = re.compile(r"(?m)^\[\^[\w-]+\]:|\[\^\d+\]")
NOT_A_LINK = re.compile(r"(?m)^(?=\[[^\]\n]+\]: *\w+\.?$)")
DEEPEST = 20


def markdown_text(file: File, encoding: str, notes: list[str]) -> str:
    """The prose, without front matter, fenced code, images, HTML tags or links' addresses."""
    source = FRONT_MATTER.sub("", whole_text(file, encoding, notes))
    source = NOT_A_LINK.sub(r"\\", FOOTNOTE_LABEL.sub("", source))
    source = EXPONENT.sub("^", NOT_PROSE.sub("", source))
    source = HTML_TAG.sub(lambda tag: " " if tag[1] in SEPARATING_TAGS else "", source)
    # In a formula, * and _ are no emphasis.
    source = FORMULA.sub(lambda formula: re.sub(r"[*_\\]", r"\\\g<0>", formula[0]), source)
    parser = markdown_it.MarkdownIt("js-default", {"maxNesting": DEEPEST})
    # An indented paragraph is more often pasted prose than code.
    blocks = parser.disable("code").parse(source)
    if fenced := sum(block.type == "fence" for block in blocks):
        notes.append(f"{file.name}: fenced blocks of code were left out: {fenced}.")
    if any(block.level >= DEEPEST - 1 for block in blocks):
        notes.append(f"Warning: {file.name}: text nested {DEEPEST} levels deep was left out.")
    lines = [_prose(block.children) for block in blocks if block.children]
    return "\n".join(without_references(lines, file.name, notes))


def _prose(tokens: list[Token]) -> str:
    pieces, is_struck_out = [], False
    for token in tokens:
        if token.type in ("s_open", "s_close"):
            is_struck_out = token.type == "s_open"
        elif token.type.endswith("break"):
            pieces.append(" ")
        elif token.type in ("text", "code_inline") and not is_struck_out:
            pieces.append(token.content)
    return " ".join("".join(pieces).split())
