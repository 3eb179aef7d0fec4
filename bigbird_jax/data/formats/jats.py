"""JATS, the XML of PubMed Central and of most publishers."""

from typing import Any

from bigbird_jax.data.formats.latex import document_body
from bigbird_jax.data.formats.markup import parse_xml, tag_of, text_of
from bigbird_jax.data.formats.prose import paragraphs
from bigbird_jax.data.formats.streams import File, read_as, whole_bytes
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.text.spelling import MARK

PARTS = ("{*}front//{*}title-group/{*}article-title", "{*}front//{*}abstract", "{*}body")
BLOCKS = {"article-title", "abstract", "sec", "title", "p", "list-item", "def-item", "break"}
LEFT_OUT = {
    *("ref-list", "fig", "fig-group", "table-wrap", "supplementary-material", "media", "fn"),
    *("object-id", "label", "annotation", "strike"),
}


def jats_text(file: File, encoding: str, notes: list[str]) -> str:
    """The title, the abstract and the body. XML names its own encoding."""
    with read_as("XML", file):
        root = parse_xml(whole_bytes(file))
    articles = [root] if tag_of(root) == "article" else root.findall("{*}article")
    if len(articles) != 1:
        raise UserError(
            f"{file.name} is XML, but not one JATS article: its root is <{tag_of(root)}>. "
            "Save each paper as JATS, HTML or text."
        )
    if articles[0].find("{*}body") is None:
        notes.append(f"Warning: {file.name} has no <body>, so only its abstract was read.")
    for formula in root.iter("{*}tex-math"):
        # Publishers wrap each formula in a whole LaTeX document.
        formula.text = document_body(formula.text or "")
    for image in root.iter("{*}inline-graphic"):
        image.text = None if tag_of(image.getparent()) == "alternatives" else MARK
    parts = (part for path in PARTS for part in articles[0].iterfind(path))
    texts = (text_of(part, BLOCKS, _is_left_out, _is_citation) for part in parts)
    return "\n".join(paragraphs("\n".join(texts)))


def _is_citation(element: Any) -> bool:
    # With no type, only the target's id tells a citation from "Figure 1" or "Table 2".
    default = "" if element.get("rid", "").lower().startswith(("f", "t", "s", "e")) else "bibr"
    return tag_of(element) == "xref" and element.get("ref-type", default) in ("bibr", "fn")


def _is_left_out(element: Any) -> bool:
    if tag_of(element) == "tex-math":
        # A formula may be given twice, as TeX and as MathML.
        return element.getparent().find("{*}math") is not None
    return tag_of(element) in LEFT_OUT
