"""LaTeX source."""

import logging
import re
from pathlib import Path
from typing import Any

from bigbird_jax.data.formats.prose import CITATION, grouped, paragraphs
from bigbird_jax.data.formats.streams import File, check_size, on_disk, read_as, whole_text
from bigbird_jax.runtime.errors import UserError

# The parser takes some seconds for this much, which is a book.
LONGEST_SOURCE = 1_000_000
DEEPEST_MACRO, DEEPEST_CONDITION = 4, 256
_LEFT_OUT = re.compile(
    r"(?s)\\begin\{(?P<name>(?:(?:wrap|sideways)?(?:figure|table)|tabular|longtable|thebibliography|"
    r"comment|tikzpicture|algorithm)\*?)\}.*?(?P<end>\\end\{\1\}|\Z)"
)


def _fraction(node: Any, l2tobj: Any) -> str:
    """Such as "(a+b)/2". pylatexenc passes its converter under the name `l2tobj`."""
    return "/".join(grouped(l2tobj.node_to_text(part)) for part in node.nodeargd.argnlist)


def _exponent(node: Any, l2tobj: Any) -> str:
    return f"^{grouped(l2tobj.node_to_text(node.nodeargd.argnlist[0]))}"


# For each group of commands: their arguments, and what they become. In pylatexenc's notation, * is
# an optional star, [ an optional argument, { a required one, and %(2)s the second of these.
COMMANDS: dict[str, tuple[str, Any]] = {
    "part chapter section subsection subsubsection paragraph": ("*[{", "\n\n%(3)s\n\n"),
    "title": ("[{", "\n\n%(2)s\n\n"),
    "cite citep citealp parencite autocite footcite": ("*[[{", CITATION),
    "citet citeauthor textcite newcite": ("*[[{", "[citation]"),
    "ref eqref autoref cref Cref pageref": ("*{", "[ref]"),
    "sout st deleted": ("[{", ""),
    "todo note fixme marginpar footnote thanks label includegraphics author date affiliation "
    "address email bibliography bibliographystyle pagestyle thispagestyle": ("*[{", ""),
    "setkeys setlength addtolength setcounter": ("{{", ""),
    "maketitle printbibliography today tableofcontents appendix newpage clearpage centering "
    "noindent smallskip medskip bigskip tiny footnotesize small normalsize large Large bf it em "
    "sc rm tt protect xspace left right big Big displaystyle limits nonumber": ("", ""),
    "textsuperscript": ("{", _exponent),
    "newline linebreak": ("", " "),
    "@ normalfont selectfont": ("", ""),
    "textless": ("", "<"),
    "textgreater": ("", ">"),
    "neg lnot": ("", "\u00ac"),
    "parbox": ("[{{", "%(3)s"),
    "added": ("[{", "%(2)s"),
    "replaced": ("[{{", "%(2)s"),
    "texttt textsf mbox url num hl enquote operatorname": ("{", "%(1)s"),
    "boldsymbol bm mathbf mathit mathsf mathtt mathcal mathbb": ("{", "%(1)s"),
    "frac dfrac tfrac": ("{{", _fraction),
    "href": ("{{", "%(2)s"),
    "item": ("[", "\n\n%(1)s "),
}
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+)\}"
_OPTION = r"\[[^\[\]]*\]"
_DEFINITION = re.compile(
    r"\\(?:(?:re)?newcommand\*?|providecommand|def)\s*\{?\\([A-Za-z]+)\}?\s*"
    rf"(?:\[(\d)\]({_OPTION})?|((?:#\d)*))\s*{_GROUP}"
)
# What the converter would get wrong, and what it is given in its place.
REWRITES = {
    r"(?<!\\)\^(?=\{)": r"\\textsuperscript",
    r"(?<=\d)(?=\\[dt]?frac)": "~",
    rf"\\(?:SI|qty)(?:{_OPTION})?{_GROUP}{_GROUP}": r"\1~\\ensuremath{\2}",
    rf"\\(?:si|unit){_GROUP}": r"\\ensuremath{\1}",
    rf"\\begin\{{minipage\}}(?:{_OPTION})*{_GROUP}|\\end\{{minipage\}}": "\n\n",
    r"\\[vh]skip\s*-?[\d.]+\s*[a-z]{2}": " ",
}
_INPUT = re.compile(
    r"\\(?:input|include|subfile|(?:sub)?import\{(?P<folder>[^{}\0]{0,200})\})"
    r"(?:\s*\{(?P<name>[^{}\0]{1,200})\}| +(?P<bare_name>[\w./-]{1,200}))"
)
# In an address or in verbatim text, % starts no comment.
_COMMENT_OR_LITERAL = re.compile(
    r"\\begin\{(?P<name>verbatim|lstlisting|minted)\}(?s:.*?)(?P<end>\\end\{(?P=name)\}|\Z)"
    r"|\\verb\*?(?P<bar>[^\w\s])(?P<verb>.*?)(?P=bar)|(?P<address>\\(?:url|href)\{[^{}\n]*\})"
    r"|(?P<escape>\\.)|%.*(?:\n[ \t]*(?=\S))?"
)
_NEW_SWITCH = re.compile(r"\\newif\s*\\if([a-zA-Z]+)")
# \iff, and commands with arguments such as \ifthenelse{...}, have no \fi.
_CONDITIONAL = re.compile(r"(\\(?:iffalse|iftrue|if(?!f\b)[a-zA-Z]*+(?!\{)|else|fi)(?![a-zA-Z]))")


def latex_text(file: File, encoding: str, notes: list[str]) -> str:
    """The title and the document's prose, with the files that it inputs and its own macros."""
    with read_as("LaTeX", file):
        source = _source(file, encoding, notes, Path(file.name).parent, set())
    source = _expanded(_without_switched_off(source, file.name), file.name)
    preamble = source.rpartition(r"\begin{document}")[0]
    title = re.search(rf"\\title(\[.*?\])?\s*{_GROUP}", preamble)
    body = (title[0] if title else "") + document_body(source)
    with read_as("LaTeX", file):
        body = _LEFT_OUT.sub(_left_out, body)
        for pattern, replacement in REWRITES.items():
            body = re.sub(pattern, replacement, body)
        text = _converted(body, file.name, notes)
    return "\n".join(paragraphs(re.sub(r"(?<!\n)\n(?![ \t]*\n)", " ", text)))


def document_body(source: str) -> str:
    """What lies within the `document` environment, or all of a source that has none."""
    return source.rpartition(r"\begin{document}")[2].partition(r"\end{document}")[0]


def _left_out(environment: re.Match[str]) -> str:
    if not environment["end"]:
        raise ValueError(rf"a \begin{{{environment['name']}}} has no \end")
    return ""


def _source(file: File, encoding: str, notes: list[str], folder: Path, seen: set[Path]) -> str:
    """The source without comments, and with each file of its folder that it inputs, once."""

    def included(command: re.Match[str]) -> str:
        name = (command["name"] or command["bare_name"]).removesuffix(".tex")
        path = (folder / (command["folder"] or "") / f"{name}.tex").resolve()
        if path in seen or not path.is_relative_to(folder.resolve()) or not path.is_file():
            notes.append(f"Warning: {file.name}: {command[0]} was not read.")
            return ""
        seen.add(path)
        part = _source(on_disk(path), encoding, notes, folder, seen)
        # A part may be a whole document, so that it compiles alone.
        return document_body(part) if r"\end{document}" in part else part

    seen.add(Path(file.name).resolve())
    source = _COMMENT_OR_LITERAL.sub(_without_comment, whole_text(file, encoding, notes))
    source = _INPUT.sub(included, source)
    check_size(file.name, len(source), LONGEST_SOURCE)
    return source


def _without_comment(match: re.Match[str]) -> str:
    """Nothing for a comment or a block of code. Literal text gets its special signs escaped."""
    if match["name"]:
        return _left_out(match)
    if match["verb"]:
        return re.sub(r"[%${}&#_]", r"\\\g<0>", match["verb"].replace("\\", r"\textbackslash "))
    if match["address"]:
        return re.sub(r"(?<!\\)[%$&#]", r"\\\g<0>", match["address"])
    return match["escape"] or ""


def _without_switched_off(source: str, name: str) -> str:
    """Without the branches that \\iffalse, \\iftrue or the author's own \\newif switch off."""
    switches = {r"\iffalse": False, r"\iftrue": True}
    settings = dict(re.findall(r"\\([a-zA-Z]+)(true|false)\b", source))
    for switch in _NEW_SWITCH.findall(source):
        switches[rf"\if{switch}"] = settings.get(switch) == "true"
    kept: list[str] = []
    # Whether each open branch is on. Both branches of any other condition are kept, as None.
    branches: list[bool | None] = []
    for piece in _CONDITIONAL.split(_NEW_SWITCH.sub("", source)):
        if piece == r"\fi":
            del branches[-1:]
        elif piece == r"\else":
            branches[-1:] = [None if is_on is None else not is_on for is_on in branches[-1:]]
        elif _CONDITIONAL.fullmatch(piece):
            branches.append(switches.get(piece))
            if len(branches) > DEEPEST_CONDITION:
                raise UserError(f"{name} has conditions nested over {DEEPEST_CONDITION} deep.")
        elif False not in branches:
            kept.append(piece)
    if False in branches:
        raise UserError(rf"{name} has an \iffalse with no \fi, which would hide the rest.")
    return "".join(kept)


def _expanded(source: str, name: str) -> str:
    """With the author's own macros written out. The converter would drop them, names and all."""
    known = {command for commands in COMMANDS for command in commands.split()}
    macros = {
        macro: (int(count or len(marks) // 2), default, body)
        for macro, count, default, marks, body in _DEFINITION.findall(source)
        if macro not in known
    }
    source, added = _DEFINITION.sub("", source), 0

    def written_out(use: re.Match[str]) -> str:
        nonlocal added
        count, default, body = macros[use[1]]
        rest, values = use[2], {}
        if default:
            given = re.match(_OPTION, rest)
            values["#1"] = (given[0] if given else default)[1:-1]
            rest = rest[given.end() :] if given else rest
        while len(values) < count and (group := re.match(rf"\s*{_GROUP}", rest)):
            values[f"#{len(values) + 1}"], rest = group[1], rest[group.end() :]
        pieces = [values.get(piece, piece) for piece in re.split(r"(#\d)", body)]
        added += sum(map(len, pieces))
        check_size(f"{name}, with its macros written out,", added, LONGEST_SOURCE)
        # Another macro may be used in what follows this one's arguments. The next round has it.
        return "".join(["{", *pieces, "}", rest])

    uses = rf"\\({'|'.join(macros)})(?![A-Za-z])((?:{_OPTION})?(?:\s*{_GROUP})*)"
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
    unknown: dict[str, None] = {}

    def unknown_command(node: Any) -> str:
        # In a formula it is a sign, and "a \lessapprox b" is not "a b".
        if node.parsing_state.in_math_mode:
            return f" {node.macroname} "
        unknown[f"\\{node.macroname}"] = None
        return ""

    writing.set_unknown_macro_spec(latex2text.MacroTextSpec("", unknown_command))
    converter = latex2text.LatexNodes2Text(writing, strict_latex_spaces=True)
    prose = str(converter.latex_to_text(source, latex_context=parsing))
    if unknown:
        notes.append(f"Warning: {name}: unknown commands were left out: {', '.join(unknown)}.")
    return prose
