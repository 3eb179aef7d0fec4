"""From a record's fields, under their usual names or a config's, to a document."""

import ast
import functools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Document, Skipped
from bigbird_jax.data.formats.streams import RECORD_LIMIT, TooLargeError, too_large
from bigbird_jax.runtime.errors import UserError

USUAL_NAMES = {
    "article": ("article", "document", "text", "article_text"),
    "summary": ("abstract", "summary", "highlights", "abstract_text"),
    "id": ("id", "article_id", "paper_id", "document_id", "doc_id"),
    "title": ("title",),
}
# BookSum's own `summary` is a record of where the summary came from.
BOOKSUM_NAMES = {"article": ("chapter",), "summary": ("summary_text",)}
MALFORMED = "a malformed record"
# Reading stops after this many malformed records, if they are most of the records so far.
ENOUGH_FAULTS = 100
DEEPEST_LIST = 8
SUMMARY_LIST_NOTE = (
    "Warning: summaries are lists, and were read as the sentences of one summary. If they are "
    "alternative references, set data.summary_list=references; if not, data.summary_list=sentences."
)
_MISSING = re.compile(
    r"|nan|null|none|n/?a|<na>|\\N|\[\]|#(n/a|(null|ref|value|num|div/0)!|name\?)", re.IGNORECASE
)
_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# A table has no lists, so pandas writes one as Python prints it, or as NumPy does, with no commas.
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED}|\.\.\.)[,\s]*+)++\]")

# Where it is, as "FILE, line N", and what was there.
Record = tuple[str, Any]


def matching(kind: str, names: Iterable[Any], config: DataConfig) -> list[Any]:
    """The names that could be this kind of field's, in any case and spacing.

    The kinds are the keys of `USUAL_NAMES`. The config's `<kind>_field`, if set, replaces those.
    """
    names, given = list(names), getattr(config, f"{kind}_field")
    if given and given in names:
        return [name for name in names if name == given]

    def among(wanted: Iterable[str]) -> list[Any]:
        return [name for x in wanted for name in names if _normalised(name) == _normalised(x)]

    if given:
        return among([given])
    if not among(USUAL_NAMES["article"]) and all(map(among, BOOKSUM_NAMES.values())):
        return among(BOOKSUM_NAMES.get(kind, USUAL_NAMES[kind]))
    return among(USUAL_NAMES[kind])


def field_name(kind: str, names: Iterable[Any], config: DataConfig, where: str) -> Any:
    """The one name that holds this kind of field. An id or a title may have none."""
    names, given = list(names), getattr(config, f"{kind}_field")
    found = matching(kind, names, config)
    if kind in ("id", "title") and not given:
        return found[0] if found else None
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"{found[0]!r} and {found[1]!r} could both be the {kind}"
    else:
        shown = ", ".join(repr(str(name)[:30]) for name in names[:12])
        problem = f"no {kind}: none of {shown} is named {given or ' or '.join(USUAL_NAMES[kind])}"
    raise UserError(f"{where}: {problem}. Name it with --config.data.{kind}_field=NAME.")


def used_fields(names: Iterable[Any], config: DataConfig, where: str) -> list[Any]:
    """Those of a table's columns that hold the article, the summary, the id and the title."""
    found = dict.fromkeys(field_name(kind, names, config, where) for kind in USUAL_NAMES)
    return [name for name in found if name is not None]


def malformed(problem: str) -> Skipped:
    """A record that cannot be read. `problem` says where it is and what is wrong with it."""
    return Skipped(MALFORMED, problem.removesuffix("."))


def to_documents(
    records: Iterable[Record | Skipped], split: str, config: DataConfig, notes: list[str]
) -> Iterator[Document | Skipped]:
    """A document for each record. One with no id is named by its place in the split.

    A malformed record is skipped. If most records are, the first one's fault is raised.
    """
    first_fault, faults, number = "", 0, 0
    for number, record in enumerate(records, 1):
        try:
            item = _document(record, f"{split}-{number}", config, notes)
        except TooLargeError:
            raise
        except UserError as error:
            item = malformed(str(error))
        if isinstance(item, Skipped) and item.reason == MALFORMED:
            first_fault, faults = first_fault or item.where, faults + 1
            if faults >= ENOUGH_FAULTS and 2 * faults > number:
                break
        yield item
    if 2 * faults > number:
        count = f" {faults:,} of the first {number:,} records are malformed." if faults > 1 else ""
        raise UserError(f"{first_fault}.{count}")


def _document(
    item: Record | Skipped, default_id: str, config: DataConfig, notes: list[str]
) -> Document | Skipped:
    if isinstance(item, Skipped):
        return item
    where, record = item
    if not isinstance(record, Mapping):
        raise UserError(f"{where}: a record must be an object, not {type(record).__name__}.")
    article, summary, id_ = (
        field_name(kind, record, config, where) for kind in ("article", "summary", "id")
    )
    if article == summary:
        raise UserError(
            f"{where}: {article!r} would be both the article and the summary. Set "
            "data.article_field and data.summary_field."
        )
    text = field_text(record[article], f"{where}: {article}")
    references = _references(record[summary], f"{where}: {summary}", config, notes)
    if len(text) + sum(map(len, references)) > RECORD_LIMIT:
        raise too_large(where)
    if is_missing(text) or not references:
        return Skipped("an empty article or summary", where)
    id_ = record.get(id_)
    id_ = field_text(str(id_) if isinstance(id_, int | float) else id_, f"{where}: the id")
    # A title that serves as the summary must not reach a first stage.
    title = title_of({k: x for k, x in record.items() if k != summary}, config, where)
    return Document(id_ or default_id, text, references[0], title, tuple(references[1:]))


def _references(value: Any, what: str, config: DataConfig, notes: list[str]) -> list[str]:
    """The reference summaries in a summary's field: one, unless a list holds alternatives."""
    value = _as_list(value, what)
    is_list = isinstance(value, list) and len(value) > 1
    texts = value if is_list and config.summary_list == "references" else [value]
    # The tags of the arXiv and PubMed files leave no doubt.
    is_in_doubt = is_list and not config.summary_list and not str(value[0]).startswith("<S>")
    if is_in_doubt and SUMMARY_LIST_NOTE not in notes:
        notes.append(SUMMARY_LIST_NOTE)
    return [text for x in texts if not is_missing(text := field_text(x, what))]


def is_missing(text: str) -> bool:
    """Whether a field's text is empty, or what a spreadsheet or a database writes for no value."""
    return bool(_MISSING.fullmatch(text))


def title_of(record: Mapping[Any, Any], config: DataConfig, where: str) -> str:
    """The record's title, or nothing. A field that nobody named, and holds no text, is no title."""
    value = record.get(field_name("title", record, config, where))
    try:
        return field_text(value, f"{where}: the title")
    except UserError:
        if config.title_field:
            raise
        return ""


@functools.lru_cache(1024)
def _normalised(name: Any) -> str:
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def _as_list(value: Any, what: str) -> Any:
    """A text such as "['a', 'b']" as that list. Any other value is returned as it is."""
    if not isinstance(value, str) or not _PRINTED_LIST.fullmatch(value):
        return value
    items = re.findall(rf"{_QUOTED}|\.\.\.", value)
    if "..." in items:
        raise UserError(f"{what} is a list that NumPy cut short with '...'. Save it as JSON Lines.")
    try:
        # An unknown escape, such as LaTeX's, stays as it is.
        with warnings.catch_warnings(action="ignore"):
            return list(map(ast.literal_eval, items))
    except (ValueError, SyntaxError):
        return value


def field_text(value: Any, what: str, depth: int = 0) -> str:
    """A field's value as clean text. `what` names it in an error."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value := _as_list(value, what), list):
        if depth == DEEPEST_LIST:
            raise UserError(f"{what} has lists nested over {depth} deep. Save it as text.")
        # The original arXiv and PubMed files wrap each sentence of a summary in these tags.
        lines = (field_text(line, what, depth + 1) for line in value)
        value = "\n".join(line.removeprefix("<S>").removesuffix("</S>").strip() for line in lines)
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeError as error:
            raise UserError(f"{what} holds bytes that are not UTF-8 text.") from error
    if not isinstance(value, str):
        raise UserError(f"{what} must be text or a list of texts, not {type(value).__name__}.")
    if not value.isascii():
        # JSON can hold half of a surrogate pair, which no tokenizer or file accepts.
        value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value.replace("\r\n", "\n").replace("\r", "\n").strip()
