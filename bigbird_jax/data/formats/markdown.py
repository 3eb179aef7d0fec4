"""Markdown."""

import re

import markdown_it
from markdown_it.token import Token

from bigbird_jax.data.formats.streams import File, whole_text

HTML_TAG = re.compile(
    r"</?(a|b|i|p|u|em|br|hr|div|span|img|su[bp]|h[1-6]|[uo]l|li|t[dhr]|table|strong|center|details|"
    r"summary|figure|figcaption)(\s+[\w-]+=[^<>]*)?\s*/?>"
)
# Front matter has a setting, or more of one, on each line. A paragraph between two rules has not.
FRONT_MATTER = re.compile(r"\A---\n[\w-]+:.*\n(?:(?:[\w-]+:.*|[ \t#].*|- .*|)\n)*?(---|\.\.\.)\n")
# Pandoc's rule, which tells a formula from two prices.
FORMULA = re.compile(r"\$(?! )[^$\n]+(?<! )\$(?!\d)")
NOT_PROSE = re.compile(r"<!--(?:(?!<!--).)*?-->|<(script|style)\b(?:(?!<\1).)*?</\1>", re.DOTALL)
SEPARATING_TAGS = {"br", "hr", "p", "li", "td", "th"}
EXPONENT = re.compile(r"<sup>(?=[-\u2212+]?\d)")
# The parser would take "[^1]: Sic" or "[Note]: important" for a link's address, and drop it.
FOOTNOTE_LABEL = re.compile(r"(?m)^\[\^[^\]\n]+\]:")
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
    # An indented paragraph is more often pasted prose than code. Struck words keep their ~~.
    blocks = parser.disable(["code", "strikethrough"]).parse(source)
    if fenced := sum(block.type == "fence" for block in blocks):
        notes.append(f"{file.name}: fenced blocks of code were left out: {fenced}.")
    if any(block.level >= DEEPEST - 1 for block in blocks):
        notes.append(f"Warning: {file.name}: text nested {DEEPEST} levels deep was left out.")
    return "\n".join("".join(map(_prose, block.children)) for block in blocks if block.children)


def _prose(token: Token) -> str:
    if token.type in ("text", "code_inline"):
        return token.content
    return " " if token.type.endswith("break") else ""
