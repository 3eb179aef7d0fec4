"""Web pages."""

import re
from typing import Any

from bigbird_jax.data.formats.markup import text_of
from bigbird_jax.data.formats.prose import paragraphs, without_references
from bigbird_jax.data.formats.streams import File, first_bytes, read_as, whole_text
from bigbird_jax.text.spelling import MARK

BLOCKS = {
    *("p", "div", "section", "article", "header", "br", "hr", "li", "dt", "dd", "td", "th"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "caption", "summary"),
}
LEFT_OUT = {
    *("head", "script", "style", "noscript", "template", "svg", "iframe", "button", "select"),
    *("nav", "aside", "footer", "figure", "dialog", "annotation", "annotation-xml"),
    *("del", "s", "strike"),
}
# Roles, classes and ids of what is not prose, as publishers, Wikipedia and arXiv use them.
LEFT_OUT_NAMES = {
    *("navigation", "banner", "contentinfo", "doc-bibliography", "references", "ref-list"),
    *("bibliography", "ltx_bibliography", "katex-html"),
}
# Pages that claim Latin-1 are often Windows-1252 or UTF-8, which are told apart without a name.
_CHARSET = re.compile(
    rb"(?i)<meta[^<>]*charset=[\"']?(iso-8859-(?!1\b)\d+|windows-125[013-8]|koi8-[ru]|shift_jis|"
    rb"euc-[jk][pr]|gb2312|gbk|gb18030|big5)"
)


def html_text(file: File, encoding: str, notes: list[str]) -> str:
    """The page's main part, or else all of it, without what a reader would not call its text."""
    from lxml import etree

    if not encoding and (declared := _CHARSET.search(first_bytes(file))):
        encoding = declared[1].decode()
    parser = etree.HTMLParser(encoding="utf-8", no_network=True)
    with read_as("HTML", file):
        page = etree.fromstring(whole_text(file, encoding, notes).encode() + b" ", parser)
        # The parser gives up in silence on a page that is nested too deeply.
        for error in parser.error_log.filter_from_fatals():
            raise ValueError(error.message)
    if page is None:
        return ""
    # Formulas may be scripts for MathJax, or images within a sentence.
    for script in page.xpath("//script[starts-with(@type, 'math/tex')]"):
        script.tag = "span"
    for image in page.xpath("//p[text()[normalize-space()]]//img"):
        image.text = image.get("alt", MARK)
    main = page.xpath("//main[not(ancestor::main)]")
    if not main and len(articles := page.xpath("//article")) == 1:
        # A lone <article> may also be only a teaser beside the text.
        main = articles if 2 * len(articles[0].xpath(".//p")) > len(page.xpath("//p")) else []
    texts = (text_of(part, BLOCKS, _is_left_out, _is_citation) for part in main or page)
    return "\n".join(without_references(paragraphs("\n".join(texts)), file.name, notes))


def _is_citation(element: Any) -> bool:
    return element.getparent().tag == "sup" and element.tag == "a"


def _is_left_out(element: Any) -> bool:
    names = " ".join(element.get(key, "") for key in ("role", "class", "id")).lower().split()
    if element.tag in LEFT_OUT or LEFT_OUT_NAMES.intersection(names):
        return True
    is_site_header = element.tag == "header" and element.find(".//nav") is not None
    is_invisible = bool(re.search(r"display: *none", element.get("style", "")))
    return is_site_header or is_invisible or "hidden" in element.attrib
