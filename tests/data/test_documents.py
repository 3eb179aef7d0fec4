"""From a document in each format to its prose."""

import gzip
import io
import json
import sys
import textwrap
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from bigbird_jax.config import DataConfig
from bigbird_jax.data.articles import read_articles
from bigbird_jax.data.formats.streams import RECORD_LIMIT
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.text.sentences import split_sentences
from tests.data.test_user_files import write_folder, zipped, zstd
from tests.study.cases import json_lines

TEXT = "Cells grow under light, and we show that they divide slowly."
CITED = "Smith J. 2020. On cells. Nature 5."


def pdf(*pages, differences="", trailer=""):
    """Each page's lines in Times. `differences` gives the font other glyphs."""
    font = (
        f"<</Type/Font/Subtype/Type1/BaseFont/Times-Roman/Encoding<</Differences[{differences}]>>>>"
    )
    kids = " ".join(f"{4 + 2 * i} 0 R" for i in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        font,
    ]
    for page in pages:
        lines = "".join(f"({line}) Tj T* " for line in page.split("\n"))
        drawing = f"BT /F 9 Tf 12 TL 50 740 Td {lines}ET"
        objects += [
            "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
            f"/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        ]
    body = "".join(f"{i} 0 obj\n{x}\nendobj\n" for i, x in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R{trailer}>>\n%%EOF".encode("latin-1")


def scan():
    figure, file = Figure(), io.BytesIO()
    figure.text(0.1, 0.5, "Downloaded from a library on the third of May")
    figure.figimage(np.eye(50))
    figure.savefig(file, format="pdf")
    return file.getvalue()


def docx(body):
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    document = f'<document xmlns="{space}"><body>{body}</body></document>'
    return zipped({"word/document.xml": document, "word/comments.xml": "<t>Private.</t>"})


def word_paragraphs(*texts):
    return "".join(f"<p><r><t>{text}</t></r></p>" for text in texts)


def latex(body, preamble=""):
    return f"\\documentclass{{article}}\n{preamble}\n\\begin{{document}}\n{body}\n\\end{{document}}"


def read(path, contents, notes=None):
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return list(read_articles(str(path), DataConfig(), [] if notes is None else notes))


def text_of(path, contents, notes=None):
    (article,) = read(path, contents, notes)
    return article.text


GOOD = {
    "a.txt": TEXT,
    "windows.txt": f"{TEXT}\r\n".encode("utf-16"),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.md": (
        "---\ntitle: x\n---\n```\ncode\n```\n\n**Cells** grow [under light](http://a.example),\n"
        "and we `show` that they divide slowly.![figure](a.png)"
    ),
    "html.md": f'---\n\n<div align="center">\n{TEXT}\n</div>\n\n---\n<script>go()</script>',
    "indented.md": f"\n    {TEXT}\n",
    "footnote.md": f"[^1]: {TEXT}\n",
    "pasted.txt": f"\x12{TEXT}\x13",
    "list": json.dumps([{"text": TEXT}]),
    "a.jsonl": json_lines([{"text": TEXT}]),
    "a.pdf": pdf("Cells grow under light, and we show that they di-\nvide slowly."),
    "glyph names.pdf": pdf(TEXT, differences="97/G61/G62/G63/G64/G65"),
    "a.html": (
        "<html><head><title>Site</title><style>p{margin:0}</style></head><body><nav>Log in</nav>"
        "<script>track()</script><p>Cells <b>grow</b> under\nlight,<sup><a href='#r'>[1]</a></sup> "
        "<!-- private -->and we show that they divide&nbsp;slowly.</p><p hidden>Accept</p>"
        f"<h2>References</h2><ol><li>{CITED}</li></ol><footer>Imprint</footer></body></html>"
    ),
    "saved as.txt": f"<!DOCTYPE html><p>Menu</p><main>{TEXT}</main>",
    "a.xml": (
        '<?xml version="1.0"?><!DOCTYPE article PUBLIC "-//NLM//DTD JATS" "JATS.dtd"><article>'
        "<front><journal-meta><issn>2050</issn></journal-meta></front><body><p>Cells grow under "
        'light [<xref ref-type="bibr">1</xref>, <xref ref-type="bibr">2</xref>], and <!-- no -->we '
        "<italic>show</italic> that they divide slowly&period;<fig><caption>A cell</caption></fig>"
        f"</p></body><back><ref-list><ref>{CITED}</ref></ref-list></back></article>"
    ),
    "a.tex": latex(
        "\\maketitle\n\\things{} \\emph{grow} under % a private remark\nlight~\\cite{a,b}, and"
        "\\jo{is {this} true?} we \\stress{show} that\n\\iffalse we lie \\fi they\\label{x} divide "
        "slowly.\n\\begin{figure}\\caption{A cell}\\end{figure}"
        f"\\begin{{thebibliography}}{{9}}\\bibitem{{a}}{CITED}\\end{{thebibliography}}",
        "\\newcommand{\\things}{Cells}\\newcommand{\\jo}[1]{\\todo{#1}}\\def\\stress#1{\\textbf{#1}}",
    ),
    "a.docx": docx(
        "<p><r><t>Cells grow under light, </t></r><del><r><delText>or not </delText></r></del>"
        "<ins><r><t>and we show </t></r></ins><r><rPr><vanish/></rPr><t>in secret </t></r>"
        "<r><t>that they divide slowly.</t></r></p>" + word_paragraphs("References", CITED)
    ),
}
LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]"
LAUGHS = "".join(f'<!ENTITY a{i + 1} "{f"&a{i};" * 10}">' for i in range(12))
BAD = {
    "empty.txt is empty": " \n",
    "empty.jsonl is empty": "",
    "empty.html is empty": "",
    "a.png is a binary file": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "a.csv is a table": "article,abstract",
    "a.rtf is RTF": r"{\rtf1 Cells grow.}",
    "rtf.txt is RTF": r"{\rtf1 Cells grow.}",
    "a.odt is OpenDocument": zipped({"content.xml": TEXT}),
    "feed.xml is XML, but not one JATS article": f"<rss>{TEXT}</rss>",
    "blank.pdf is a PDF with no text": pdf(""),
    "cut.pdf as a PDF": pdf(TEXT)[:60],
    "locked.pdf is a PDF with a password": pdf(TEXT, trailer=LOCK),
    "shifted.pdf is a PDF whose text is unreadable": pdf(
        "Fhoov jurz xqghu oljkw/ dqg zh vkrz wkdw"
    ),
    "signs.pdf is a PDF whose text is unreadable": pdf("!#$ %&*+ ,#-$! /0&12 3#$ 4*+5 %&6"),
    "deep.xml as XML": "<article>" + "<p>" * 5000 + "</p>" * 5000 + "</article>",
    "deep.html as HTML": "<p>Start.</p>" + "<div>" * 5000 + TEXT,
    "deep.docx as a Word document": docx("<p>" * 5000 + "</p>" * 5000),
    "code.tex as LaTeX: a \\begin{verbatim} has no": latex(f"One.\\begin{{verbatim}}{TEXT}"),
    "open.tex as LaTeX: a \\begin{table} has no": latex(f"One.\\begin{{table}}{TEXT}"),
    "off.tex has an \\iffalse with no": latex(f"One.\\iffalse {TEXT}"),
    "deep.tex as LaTeX": latex("{" * 5000 + TEXT),
    "loop.tex, with its macros written out, is larger": latex(
        "\\a", "\\def\\a{" + "\\a " * 999 + "}"
    ),
}


@pytest.mark.parametrize("name", GOOD)
def test_each_kind_of_file_gives_its_prose(name, tmp_path):
    assert text_of(tmp_path / name, GOOD[name]) == TEXT


@pytest.mark.parametrize("name", ["a.pdf", "a.xml", "a.tex", "a.docx", "a.txt.gz"])
def test_a_pipe_is_known_by_its_contents(name, monkeypatch):
    data = GOOD[name].encode() if isinstance(GOOD[name], str) else GOOD[name]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert [article.text for article in read_articles("-", DataConfig(), [])] == [TEXT]


@pytest.mark.parametrize("message", BAD)
def test_an_unusable_file_is_named_with_the_cause(message, tmp_path):
    (error,) = read(tmp_path / message.split()[0].rstrip(","), BAD[message])
    assert isinstance(error, UserError)
    assert message in str(error)


SENTENCE = st.lists(st.sampled_from(["cells", "in", "DNA", "12", "mice"]), min_size=14, max_size=20)


@settings(max_examples=15)
@given(st.lists(SENTENCE.map(lambda x: f"We saw {' '.join(x)} growing."), min_size=1, max_size=4))
def test_one_paper_has_the_same_sentences_in_every_format(tmp_path_factory, sentences):
    folder, marked = tmp_path_factory.mktemp("each"), "".join(f"<p>{x}</p>" for x in sentences)
    for name, contents in {
        "a.md": "# Results\n" + "\n\n".join(sentences),
        "a.tex": latex("\\section{Results}\n" + textwrap.fill(" ".join(sentences), 50)),
        "a.html": f"<h1>Results</h1>{marked}",
        "a.xml": f"<article><body><sec><title>Results</title>{marked}</sec></body></article>",
        "a.docx": docx(word_paragraphs("Results", *sentences)),
        "a.pdf": pdf("Results\n" + textwrap.fill(" ".join(sentences), 40)),
    }.items():
        assert split_sentences(text_of(folder / name, contents)) == ["Results", *sentences], name


@pytest.mark.parametrize("suffix", [".txt", ".md", ".tex", ".html", ".xml"])
def test_a_huge_document_is_refused(tmp_path, suffix):
    (error,) = read(tmp_path / f"a{suffix}.zst", zstd(b"a" * (RECORD_LIMIT + 1)))
    assert "larger than the limit" in str(error)


def test_a_pdf_that_swells_is_refused_before_it_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr("bigbird_jax.data.formats.pdf.UNPACKED_DRAWING", 10**5)
    swelling = b"9 0 obj<</Filter/FlateDecode>>stream\n%sendstream" % zlib.compress(b" " * 10**6)
    assert "larger than the limit" in str(read(tmp_path / "a.pdf", pdf(TEXT) + swelling)[0])
    image = swelling.replace(b"<<", b"<</Subtype/Image")
    assert text_of(tmp_path / "a.pdf", pdf(TEXT) + image + b" endobj") == TEXT


def test_xml_entities_fetch_nothing_and_expand_nothing(tmp_path):
    (tmp_path / "private.txt").write_text("hidden words")
    outside = f'<!ENTITY a12 SYSTEM "{(tmp_path / "private.txt").as_uri()}">'
    article = "<!DOCTYPE article [{}]><article><body><p>Cells &a12; grow.</p></body></article>"
    assert text_of(tmp_path / "a.xml", article.format(outside)) == "Cells &a12; grow."
    (result,) = read(tmp_path / "a.xml", article.format(f'<!ENTITY a0 "ha">{LAUGHS}'))
    assert isinstance(result, UserError) or result.text == "Cells &a12; grow."


def test_an_exponent_stays_an_exponent(tmp_path):
    raised = '<r><rPr><vertAlign val="superscript"/></rPr><t>3</t></r>'
    for name, contents in {
        "a.html": "<p>10<sup>3</sup></p>",
        "a.xml": "<article><body><msup><mn>10</mn><mn>3</mn></msup></body></article>",
        "a.docx": docx(f"<p><r><t>10</t></r>{raised}</p>"),
        "a.tex": latex("$10^{3}$"),
        "b.tex": latex(r"10\textsuperscript{3}"),
        "a.md": "10<sup>3</sup>",
    }.items():
        assert text_of(tmp_path / name, contents) == "10^3", name


def test_a_fraction_or_a_root_keeps_its_sign_and_its_brackets(tmp_path):
    mathml = "<mfrac><mrow>a+b</mrow><msqrt>2</msqrt></mfrac>"
    word = "<f><num><r><t>a+b</t></r></num><den><rad><deg/><e><r><t>2</t></r></e></rad></den></f>"
    for name, contents in {"a.html": f"<math>{mathml}</math>", "a.docx": docx(word)}.items():
        assert text_of(tmp_path / name, contents) == "(a+b)/(\u221a2)", name
    assert text_of(tmp_path / "a.tex", latex(r"$\frac{a+b}{2}$")) == "(a+b)/2"


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (r"See \url{a.org/b%20c} or \href{a.org/%20}{ours} now.", "See a.org/b%20c or ours now."),
        (r"Type \verb|50% {| there.", "Type 50% { there."),
        ("One.\\begin{verbatim}\n\\end{document}\n\\end{verbatim} Two.", "One. Two."),
        (r"One.\iffalse \ifx ab \else c \fi private \fi{} Two.", "One. Two."),
        (r"\newcommand{\dose}[2][5]{#1 #2}\dose{g}, \dose[7]{kg}", "5 g, 7 kg"),
        (r"\newcommand{\span}[2]{#1 to #2}\span{1} {2} {\bf days}", "1 to 2 days"),
        (r"$a \oursign b$, $\neg c$, d \textless{} e", "a oursign b, \u00acc, d < e"),
        (r"$2^{n+1}$ or $1\frac{1}{2}$", "2^(n+1) or 1 1/2"),
        (r"One\newline two, by NASA\@.", "One two, by NASA."),
        (r"\SI{3.5}{\milli\second}", "3.5 milli second"),
        (r"\newif\ifdraft\ifdraft private \else Public.\fi", "Public."),
        (r"\newif\iffinal\finaltrue\iffinal Public.\else private\fi", "Public."),
        (r"\vskip 0.3in\begin{minipage}{0.4\textwidth}\parbox{3cm}{One.}\end{minipage}", "One."),
    ],
)
def test_latex_keeps_what_a_reader_of_the_paper_would_see(tmp_path, source, wanted):
    assert text_of(tmp_path / "a.tex", latex(source)) == wanted


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("one<br>two", "one two"),
        ("2*3*4 grids[^1]", "2*3*4 grids"),
        (f"Cells.\n\n# References\n\n{CITED}", "Cells."),
        (
            "[Warning]: toxic\n\nSee [this][a].\n\n[a]: http://a.example",
            "[Warning]: toxic\nSee this.",
        ),
    ],
)
def test_markdown_loses_no_word_and_joins_none(tmp_path, source, wanted):
    assert text_of(tmp_path / "a.md", source) == wanted


def test_only_a_list_of_cited_works_is_left_out_under_references(tmp_path):
    about = ["Pointers", "References", "A reference is an alias.", "Conclusion", "Use them."]
    assert text_of(tmp_path / "a.docx", docx(word_paragraphs(*about))).split("\n") == about
    paper = word_paragraphs(TEXT, "References", CITED, "Methods", "Mice were bred in 2019.")
    assert text_of(tmp_path / "a.docx", docx(paper)) == f"{TEXT}\nMethods\nMice were bred in 2019."


def test_struck_out_words_are_left_out(tmp_path):
    struck = "<r><t>It is </t></r><r><rPr><strike/></rPr><t>not </t></r><r><t>safe.</t></r>"
    for name, contents in {
        "a.md": "It is ~~not~~ safe.",
        "a.html": "<p>It is <s>not</s> safe.</p>",
        "a.xml": "<article><body>It is <strike>not</strike> safe.</body></article>",
        "a.tex": latex(r"It is \sout{not} \deleted{very} \replaced{safe}{sound}."),
        "a.docx": docx(f"<p>{struck}</p>"),
    }.items():
        assert text_of(tmp_path / name, contents) == "It is safe.", name


def test_words_symbol_font_gives_greek_letters(tmp_path):
    run = '<r><rPr><rFonts hAnsi="Symbol" ascii="Symbol"/></rPr><t>m</t></r><r><t>g </t></r>'
    inserted = '<r><sym font="Symbol" char="F0A3"/><sym font="Wingdings" char="F06D"/></r>'
    assert text_of(tmp_path / "a.docx", docx(f"<p>{run}{inserted}</p>")) == "\u03bcg \u2264[?]"


def test_a_formula_that_is_a_script_or_an_image_leaves_its_text_or_a_mark(tmp_path):
    page = '<p>At <script type="math/tex">p<0.05</script> or <img alt="p<0.01"></p>'
    assert text_of(tmp_path / "a.html", page) == "At p<0.05 or p<0.01"
    formula = rf"<tex-math>{latex('$b=3$')}</tex-math>"
    cited = '<xref ref-type="bibr"><sup>3</sup></xref>'
    article = f"<article><body>In 2019{cited} {formula} <inline-graphic/> mg</body></article>"
    assert text_of(tmp_path / "a.xml", article) == "In 2019 $b=3$ [?] mg"


def test_a_page_is_read_in_the_encoding_that_it_names_and_from_its_one_article(tmp_path):
    page = '<meta charset="iso-8859-2"><div>Accept cookies</div>'
    page += "<article><p>\u0141\u00f3d\u017a</p>"
    assert text_of(tmp_path / "a.html", page.encode("iso-8859-2")) == "\u0141\u00f3d\u017a"


def test_latex_reads_its_parts_however_they_are_named(tmp_path):
    write_folder(tmp_path, {"a.tex": latex("Two."), "s/b.tex": "Three.", "s/c.tex": "Four."})
    source = latex(r"One. \subfile{a} \import{s/}{b} \input s/c Five.")
    assert text_of(tmp_path / "main.tex", source).split() == [
        "One.",
        "Two.",
        "Three.",
        "Four.",
        "Five.",
    ]


def test_only_a_small_raised_number_in_a_pdf_is_an_exponent(tmp_path):
    page = "We counted 103 flasks with 10) Tj /F 6 Tf 4 Ts (3) Tj /F 9 Tf 0 Ts ( cells."
    assert text_of(tmp_path / "a.pdf", pdf(page)) == "We counted 103 flasks with 10^3 cells."


def test_a_line_of_the_contents_does_not_hide_the_paper(tmp_path):
    page = "Contents\nReferences\n" + "The pond froze in 2019.\n" * 9 + TEXT
    assert TEXT in text_of(tmp_path / "a.pdf", pdf(page))


def test_a_pdf_keeps_a_hyphen_before_a_number_or_a_conjunction(tmp_path):
    text = text_of(tmp_path / "a.pdf", pdf("We ran the pre-\nand post-test for COVID-\n19 cases."))
    assert text == "We ran the pre- and post-test for COVID-19 cases."


def test_latex_inputs_only_its_own_folders_files_and_names_what_it_leaves_out(tmp_path):
    write_folder(tmp_path, {"paper/part.tex": "5\\% \\input{part}", "outside.tex": "hidden"})
    notes, source = [], latex("\\input{part}\\input{../outside}use \\ours daily")
    assert text_of(tmp_path / "paper/a.tex", source, notes) == "5% use daily"
    assert all(x in " ".join(notes) for x in ("{part} was not", "outside} was not", "\\ours"))


def test_markdown_keeps_its_formulas_and_names_the_code_that_it_leaves_out(tmp_path):
    notes, text = [], r"Let $a*b$ and $c*d_1 \{x\}$, if a<b and c>d."
    assert text_of(tmp_path / "a.md", f"{text}\n```\ncode\n```", notes) == text
    assert "code" in notes[0]
    assert text_of(tmp_path / "a.md", "$5 *each* and $6") == "$5 each and $6"
    assert TEXT in text_of(tmp_path / "a.md", f"---\nNote: read on\n\n{TEXT}\n\n---\n")


@pytest.mark.parametrize("differences", ["28/fi/fl", "28/unnamed/nameless"])
def test_a_pdfs_ligatures_become_letters(tmp_path, differences):
    page = "The \x1crst \x1clter con\x1cnes the \x1dow of \x1cne silt."
    wanted = "The first filter confines the flow of fine silt."
    assert text_of(tmp_path / "a.pdf", pdf(page, differences=differences)) == wanted


def test_a_pdfs_broken_words_are_joined_and_its_compounds_kept(tmp_path):
    page = (
        "A low-cost pump is a well-\nknown tool, and our low-\ncost design needs no mainte-\nnance."
    )
    wanted = "A low-cost pump is a well-known tool, and our low-cost design needs no maintenance."
    assert text_of(tmp_path / "a.pdf", pdf(page)) == wanted


def test_a_pdf_loses_its_running_heads_and_references_and_keeps_its_appendix(tmp_path):
    bodies = ["Cells grow under light, and we", "show that they divide slowly."]
    bodies.append(f"References\n{CITED}\nAppendix A\nMice run.")
    pages = [f"Journal of Cells 7, page {i}\n{x}\n{i}" for i, x in enumerate(bodies, 1)]
    notes = []
    text = text_of(tmp_path / "a.pdf", pdf(*pages), notes)
    assert split_sentences(text) == [TEXT, "Appendix A", "Mice run."]
    assert "References" in notes[0]


def test_a_scan_is_refused_and_one_unreadable_page_is_named(tmp_path):
    assert "no text" in str(read(tmp_path / "a.pdf", scan())[0])
    notes = []
    assert text_of(tmp_path / "a.pdf", pdf(TEXT, "!#$ %&*+ ,#-$!"), notes) == TEXT
    assert "1 of 2 pages" in notes[0]


def test_a_folder_gives_its_documents_and_names_the_rest(tmp_path):
    files = {"a.txt": TEXT, "b.rtf": "", "c.png": b"\0", "more/d.tex": GOOD["a.tex"], ".e.txt": "x"}
    notes = []
    first, refused, last = read_articles(str(write_folder(tmp_path, files)), DataConfig(), notes)
    assert (first.text, last.text, last.file) == (TEXT, TEXT, f"{tmp_path}/more/d.tex")
    assert "b.rtf is RTF" in str(refused)
    assert "c.png" in notes[0]


def test_a_broken_record_does_not_hide_the_next(tmp_path):
    first, error, last = read(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": \n{"text": "b"}\n')
    assert (first.text, last.text) == ("a", "b")
    assert "line 2" in str(error)
