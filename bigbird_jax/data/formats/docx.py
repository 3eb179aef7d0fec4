"""Word documents, as they read with all tracked changes accepted."""

import string
import zipfile
from typing import Any

from bigbird_jax.data.formats.markup import parse_xml, tag_of
from bigbird_jax.data.formats.prose import grouped, paragraphs, without_references
from bigbird_jax.data.formats.streams import File, open_seekable, read_as, whole_bytes
from bigbird_jax.text.spelling import MARK

# Comments, headers and footnotes lie in other parts of the file.
BODY = "word/document.xml"
SIGNS = {"p": "\n", "br": " ", "cr": " ", "tab": " ", "noBreakHyphen": "-"}
EQUATION_PARTS = {"num": "{}/", "den": "{}", "sup": "^{}", "rad": "\u221a{}"}
# What the font Symbol draws for each character. Older papers write micrograms as "mg" in it.
SYMBOL_FONT = str.maketrans(
    string.ascii_letters + "\xa3\xb3\xb4\xb9\xbb\xae\xa5\xa2",
    "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ≤≥\u00d7≠≈→∞\u2032",
)
LEFT_OUT = {"del", "moveFrom", "Fallback", "pPr"}


def docx_text(file: File, encoding: str, notes: list[str]) -> str:
    """The body's paragraphs, without comments, deletions, hidden text or the bibliography."""
    with read_as("a Word document", file), open_seekable(file) as stream:
        archive = zipfile.ZipFile(stream)
        body = parse_xml(whole_bytes(file._replace(open=lambda: archive.open(BODY))))
        lines = paragraphs(_text(body))
    return "\n".join(without_references(lines, file.name, notes))


def _text(element: Any) -> str:
    tag = tag_of(element)
    if tag == "t":
        return "".join(element.itertext())
    if not tag or tag in LEFT_OUT or "bibliography" in _setting(element, "pPr", "pStyle").lower():
        return ""
    if any(_setting(element, "rPr", x) in ("1", "true") for x in ("vanish", "strike", "dstrike")):
        return ""
    if tag == "sym":
        return _symbol(element)
    text = "".join(map(_text, element)) + SIGNS.get(tag, "")
    if element.xpath("*[local-name()='rPr']/*/@*[local-name()='ascii' and .='Symbol']"):
        text = text.translate(SYMBOL_FONT)
    if tag in EQUATION_PARTS and text:
        return EQUATION_PARTS[tag].format(grouped(text))
    # Without a sign, 10 squared would be 102.
    is_raised = _setting(element, "rPr", "vertAlign") == "superscript"
    return f"^{text}" if is_raised and text.lstrip("-\u2212")[:1].isdigit() else text


def _symbol(element: Any) -> str:
    """An inserted symbol, which Word gives as a font and a place in it, such as F06D."""
    given = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
    character = chr(int(given.get("char", "0")[-2:], 16))
    is_known = ord(character) in SYMBOL_FONT or character in "<>=+-\u00b1\u00b0"
    return character.translate(SYMBOL_FONT) if given.get("font") == "Symbol" and is_known else MARK


def _setting(element: Any, group: str, name: str) -> str:
    """A property of a paragraph or of a run of text. One that is there with no value is on."""
    found = element.find(f"{{*}}{group}/{{*}}{name}")
    return "" if found is None else next(iter(found.attrib.values()), "true")
