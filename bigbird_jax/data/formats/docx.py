"""Word documents, as they read with all tracked changes accepted."""

import zipfile
from typing import Any

from bigbird_jax.data.formats.markup import parse_xml, tag_of
from bigbird_jax.data.formats.prose import grouped, paragraphs, without_references
from bigbird_jax.data.formats.streams import File, open_seekable, read_as, whole_bytes

# Comments, headers and footnotes lie in other parts of the file.
BODY = "word/document.xml"
SIGNS = {"p": "\n", "br": " ", "cr": " ", "tab": " ", "noBreakHyphen": "-", "sym": "[?]"}
EQUATION_PARTS = {"num": "{}/", "den": "{}", "sup": "^{}", "rad": "\u221a{}"}
LEFT_OUT = {"del", "moveFrom", "Fallback", "pPr"}


def docx_text(file: File, encoding: str, notes: list[str]) -> str:
    """The body's paragraphs, without comments, deletions, hidden text or the bibliography."""
    with read_as("a Word document", file), open_seekable(file) as stream:
        archive = zipfile.ZipFile(stream)
        body = parse_xml(whole_bytes(file._replace(open=lambda: archive.open(BODY))))
    return "\n".join(without_references(paragraphs(_text(body)), file.name, notes))


def _text(element: Any) -> str:
    tag = tag_of(element)
    if tag == "t":
        return "".join(element.itertext())
    if tag in LEFT_OUT or "bibliography" in _setting(element, "pPr", "pStyle").lower():
        return ""
    if _setting(element, "rPr", "vanish") in ("1", "true"):
        return ""
    text = "".join(map(_text, element)) + SIGNS.get(tag, "")
    if tag in EQUATION_PARTS and text:
        return EQUATION_PARTS[tag].format(grouped(text))
    # Without a sign, 10 squared would be 102.
    is_raised = _setting(element, "rPr", "vertAlign") == "superscript"
    return f"^{text}" if is_raised and text.lstrip("-\u2212")[:1].isdigit() else text


def _setting(element: Any, group: str, name: str) -> str:
    """A property of a paragraph or of a run of text. One that is there with no value is on."""
    found = element.find(f"{{*}}{group}/{{*}}{name}")
    return "" if found is None else next(iter(found.attrib.values()), "true")
