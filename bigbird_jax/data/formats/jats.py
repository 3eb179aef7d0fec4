"""JATS, the XML of PubMed Central and of most publishers."""

from bigbird_jax.data.formats.markup import parse_xml, tag_of, text_of
from bigbird_jax.data.formats.prose import paragraphs
from bigbird_jax.data.formats.streams import File, read_as, whole_bytes
from bigbird_jax.errors import UserError

PARTS = ("{*}front//{*}title-group/{*}article-title", "{*}front//{*}abstract", "{*}body")
BLOCKS = {"article-title", "abstract", "sec", "title", "p", "list-item", "def-item", "break"}
LEFT_OUT = {
    *("ref-list", "fig", "fig-group", "table-wrap", "supplementary-material", "media", "fn"),
    *("object-id", "label", "annotation"),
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
    texts = (
        text_of(
            part,
            BLOCKS,
            # A formula may be given twice, as TeX and as MathML.
            lambda x: tag_of(x) in LEFT_OUT or (tag_of(x) == "tex-math" and len(x.getparent()) > 1),
            lambda x: tag_of(x) == "xref" and x.get("ref-type") in ("bibr", "fn"),
        )
        for path in PARTS
        for part in articles[0].iterfind(path)
    )
    return "\n".join(paragraphs("\n".join(texts)))
