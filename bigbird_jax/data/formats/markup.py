"""What HTML, JATS and Word's XML share: from a tree of elements to its text."""

import html
import re
from collections.abc import Callable, Container
from typing import Any

from bigbird_jax.data.formats.prose import CITATION, grouped

# The sign between the two parts of a MathML power or fraction.
BETWEEN_PARTS = {"msup": "^", "mfrac": "/"}
_NUMBERS = re.compile(r"\^?[\[(]?\d+([,\u2013 -]+\d+)*[\])]?")


def parse_xml(data: bytes) -> Any:
    """The root. No entity is fetched or expanded, and nesting stops at 256 levels."""
    from lxml import etree

    parser = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False)
    return etree.fromstring(data.lstrip(), parser)


def tag_of(element: Any) -> str:
    """The element's name without its namespace. A comment or an entity has none."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def text_of(
    element: Any,
    blocks: Container[str],
    is_left_out: Callable[[Any], bool],
    is_citation: Callable[[Any], bool],
) -> str:
    """The element's text, with each of the `blocks` on a line of its own."""
    if not (tag := tag_of(element)):
        # A standard entity, such as &alpha;, is its character. Any other stays visible by name.
        return html.unescape(element.text) if hasattr(element, "name") else ""
    if is_left_out(element):
        return ""
    pieces = [(element.text or "").replace("\n", " ")]
    for child in element:
        pieces.append(text_of(child, blocks, is_left_out, is_citation))
        pieces.append((child.tail or "").replace("\n", " "))
    text = "".join(pieces)
    if is_citation(element) and _NUMBERS.fullmatch(text.strip()):
        return CITATION
    # Without a sign, 10 squared would be 102.
    if tag == "sup" and re.match(r"[-\u2212+]?\d", text):
        return f"^{text}"
    if tag in BETWEEN_PARTS and len(element) == 2:
        return BETWEEN_PARTS[tag].join(map(grouped, pieces[1::2]))
    if tag == "msqrt":
        return f"\u221a{grouped(text)}"
    return f"\n{text}\n" if tag in blocks else text
