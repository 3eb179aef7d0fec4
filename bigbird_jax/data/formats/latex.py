"""LaTeX source."""

import logging
import re
from pathlib import Path
from typing import Any

from bigbird_jax.data.formats.prose import CITATION, paragraphs
from bigbird_jax.data.formats.streams import File, check_size, on_disk, read_as, whole_text

# The parser takes some seconds for this much, which is a book.
LONGEST_SOURCE = 1_000_000
DEEPEST_MACRO = 4
LEFT_OUT = "figure table tabular thebibliography comment tikzpicture verbatim lstlisting algorithm"
# For each group of commands: their arguments as pylatexenc writes them, and what they become.
COMMANDS = {
    "part chapter section subsection subsubsection paragraph": ("*[{", "\n\n%(3)s\n\n"),
    "title": ("[{", "\n\n%(2)s\n\n"),
    "cite citep citealp parencite autocite footcite": ("*[[{", CITATION),
    "citet citeauthor textcite newcite": ("*[[{", "[citation]"),
    "ref eqref autoref cref Cref pageref": ("*{", "[ref]"),
    "todo note fixme marginpar footnote thanks label includegraphics author date affiliation "
    "address email bibliography bibliographystyle pagestyle thispagestyle": ("*[{", ""),
    "setkeys setlength addtolength setcounter": ("{{", ""),
    "maketitle printbibliography today": ("", ""),
    "texttt textsf mbox url mathbf mathit mathsf mathtt mathcal mathbb": ("{", "%(1)s"),
    "href": ("{{", "%(2)s"),
    "item": ("[", "\n\n%(1)s "),
}
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+)\}"
_DEFINITION = re.compile(
    r"\\(?:(?:re)?newcommand\*?|providecommand|def)\s*\{?\\([A-Za-z]+)\}?\s*"
    rf"(?:\[(\d)\]|((?:#\d)*))\s*{_GROUP}"
)
_COMMENT = re.compile(r"(\\.)|%.*(?:\n[ \t]*(?=\S))?")
# Such as a method's name, where a style file defines it.
_COMMAND_AS_WORD = re.compile(r"(?<=[a-z.,] )\\([A-Za-z]+)(?:\{\}|\\)?(?=[.,]| [a-z])")
_SWITCHED_OFF = re.compile(r"\\iffalse\b.*?(?:\\(?:else|fi)\b|\Z)", re.DOTALL)


def latex_text(file: File, encoding: str, notes: list[str]) -> str:
    """The title and the document's prose, with the files that it inputs and its own macros."""
    source = _expanded(_source(file, encoding, notes, Path(file.name).parent, set()), file.name)
    preamble, _, body = source.rpartition(r"\begin{document}")
    title = re.search(rf"\\title(\[.*?\])?\s*{_GROUP}", preamble)
    body = (title[0] if title else "") + body.partition(r"\end{document}")[0]
    floats = rf"\\begin\{{(({LEFT_OUT.replace(' ', '|')})\*?)\}}.*?(\\end\{{\1\}}|\Z)"
    with read_as("LaTeX", file):
        text = _converted(re.sub(floats, "", body, flags=re.DOTALL), file.name, notes)
    return "\n".join(paragraphs(re.sub(r"(?<!\n)\n(?![ \t]*\n)", " ", text)))


def _source(file: File, encoding: str, notes: list[str], folder: Path, seen: set[Path]) -> str:
    """The source without comments, and with each file of its folder that it inputs, once."""

    def included(command: re.Match[str]) -> str:
        path = (folder / f"{command[1].removesuffix('.tex')}.tex").resolve()
        if path in seen or not path.is_relative_to(folder.resolve()) or not path.is_file():
            notes.append(f"Warning: {file.name}: {command[0]} was not read.")
            return ""
        seen.add(path)
        return _source(on_disk(path), encoding, notes, folder, seen)

    seen.add(Path(file.name).resolve())
    source = _SWITCHED_OFF.sub("", _COMMENT.sub(r"\1", whole_text(file, encoding, notes)))
    source = re.sub(r"\\(?:input|include)\{([^{}\0]{1,200})\}", included, source)
    check_size(file.name, len(source), LONGEST_SOURCE)
    return source


def _expanded(source: str, name: str) -> str:
    """With the author's own macros written out. The converter would drop them, names and all."""
    known = {command for commands in COMMANDS for command in commands.split()}
    macros = {
        macro: (int(count or len(marks) // 2), body)
        for macro, count, marks, body in _DEFINITION.findall(source)
        if macro not in known
    }
    source, added = _DEFINITION.sub("", source), 0

    def written_out(use: re.Match[str]) -> str:
        nonlocal added
        (count, body), groups = macros[use[1]], list(re.finditer(_GROUP, use[2]))
        values = {f"#{i}": group[1] for i, group in enumerate(groups[:count], 1)}
        pieces = [values.get(piece, piece) for piece in re.split(r"(#\d)", body)]
        added += sum(map(len, pieces))
        check_size(f"{name}, with its macros written out,", added, LONGEST_SOURCE)
        return "".join(["{", *pieces, "}", *(group[0] for group in groups[count:])])

    uses = rf"\\({'|'.join(macros)})(?![A-Za-z])((?:{_GROUP})*)"
    for _ in range(DEEPEST_MACRO if macros else 0):
        source = re.sub(uses, written_out, source)
    return source


def _converted(source: str, name: str, notes: list[str]) -> str:
    from pylatexenc import latex2text, latexwalker, macrospec

    logging.getLogger("pylatexenc").setLevel(logging.ERROR)
    parsing: Any = latexwalker.get_default_latex_context_db()
    writing: Any = latex2text.get_default_latex_context_db()
    for commands, (arguments, text) in COMMANDS.items():
        specs = [macrospec.MacroSpec(x, arguments) for x in commands.split()]
        parsing.add_context_category(commands, specs, prepend=True)
        texts = [latex2text.MacroTextSpec(x, text) for x in commands.split()]
        writing.add_context_category(commands, texts, prepend=True)
    words = dict.fromkeys(_COMMAND_AS_WORD.findall(source))
    if unknown := [f"\\{x}" for x in words if writing.get_macro_spec(x) is None]:
        notes.append(f"Warning: {name}: unknown commands were left out: {', '.join(unknown[:8])}.")
    converter = latex2text.LatexNodes2Text(writing, strict_latex_spaces=True)
    return str(converter.latex_to_text(source, latex_context=parsing))
