"""Web pages."""

import re
from typing import Any

from bigbird_jax.data.formats.markup import text_of
from bigbird_jax.data.formats.prose import paragraphs, without_references
from bigbird_jax.data.formats.streams import File, read_as, whole_text

BLOCKS = {
    *("p", "div", "section", "article", "header", "br", "hr", "li", "dt", "dd", "td", "th"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "caption", "summary"),
}
LEFT_OUT = {
    *("head", "script", "style", "noscript", "template", "svg", "iframe", "button", "select"),
    *("nav", "aside", "footer", "figure", "dialog", "del", "annotation", "annotation-xml"),
}
# Roles, classes and ids, as publishers, Wikipedia and arXiv use them.
FURNITURE = {
    *("navigation", "banner", "contentinfo", "doc-bibliography", "references", "ref-list"),
    *("bibliography", "ltx_bibliography"),
}


def html_text(file: File, encoding: str, notes: list[str]) -> str:
    """The page's main part, or else all of it, without what a reader would not call its text."""
    from lxml import etree

    parser = etree.HTMLParser(encoding="utf-8", no_network=True)
    with read_as("HTML", file):
        page = etree.fromstring(whole_text(file, encoding, notes).encode() + b" ", parser)
        # The parser gives up in silence on a page that is nested too deeply.
        for error in parser.error_log.filter_from_fatals():
            raise ValueError(error.message)
    if page is None:
        return ""
    texts = (
        text_of(part, BLOCKS, _is_left_out, lambda x: x.getparent().tag == "sup" and x.tag == "a")
        for part in page.xpath("//main[not(ancestor::main)]") or page
    )
    return "\n".join(without_references(paragraphs("\n".join(texts)), file.name, notes))


def _is_left_out(element: Any) -> bool:
    names = " ".join(element.get(key, "") for key in ("role", "class", "id")).lower().split()
    is_hidden = element.get("hidden") is not None or re.search(
        r"display: *none", element.get("style", "")
    )
    is_site_header = element.tag == "header" and element.find(".//nav") is not None
    return bool(element.tag in LEFT_OUT or FURNITURE & set(names) or is_hidden or is_site_header)
