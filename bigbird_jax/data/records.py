"""From a record's fields, under their usual names or a config's, to a document."""

import ast
import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bigbird_jax.config import DataConfig
from bigbird_jax.data.documents import Document, Skipped
from bigbird_jax.data.text_file import RECORD_LIMIT, too_large
from bigbird_jax.errors import UserError

USUAL_NAMES = {
    "article": ("article", "document", "text", "article_text"),
    "summary": ("abstract", "summary", "highlights", "abstract_text"),
    "id": ("id", "article_id", "paper_id", "document_id", "doc_id"),
    "title": ("title",),
}

# Where it is, as "FILE, line N", and what was there.
Record = tuple[str, Any]


def matching(kind: str, names: Iterable[Any], config: DataConfig) -> list[Any]:
    """The names that could be those of this kind of field, in any case and spacing."""
    names, given = list(names), getattr(config, f"{kind}_field")
    if given and given in names:
        return [name for name in names if name == given]
    wanted = [given] if given else USUAL_NAMES[kind]
    return [name for choice in wanted for name in names if _plain(name) == _plain(choice)]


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


def to_documents(
    records: Iterable[Record | Skipped], split: str, config: DataConfig
) -> Iterator[Document | Skipped]:
    """A document for each record. One with no id is named by its place in the split."""
    for number, item in enumerate(records, 1):
        if isinstance(item, Skipped):
            yield item
            continue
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
        texts = [field_text(record[name], f"{where}: {name}") for name in (article, summary)]
        if sum(map(len, texts)) > RECORD_LIMIT:
            raise too_large(where)
        if not all(texts):
            yield Skipped("an empty article or summary", where)
            continue
        id_ = record.get(id_)
        id_ = field_text(str(id_) if isinstance(id_, int | float) else id_, f"{where}: the id")
        # A title that serves as the summary must not reach a first stage.
        title = title_of({k: x for k, x in record.items() if k != summary}, config, where)
        yield Document(id_ or f"{split}-{number}", texts[0], texts[1], title)


def title_of(record: Mapping[Any, Any], config: DataConfig, where: str) -> str:
    """The record's title, or nothing. A field that nobody named, and holds no text, is no title."""
    value = record.get(field_name("title", record, config, where))
    try:
        return field_text(value, f"{where}: the title")
    except UserError:
        if config.title_field:
            raise
        return ""


def _plain(name: Any) -> str:
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def field_text(value: Any, what: str) -> str:
    """A field's value as clean text. `what` names it in an error."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, str) and re.fullmatch(r"""\[['"].*['"]\]""", value):
        # A table has no lists, so pandas writes one as Python would print it.
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError):
            value = ast.literal_eval(value)
    if isinstance(value, list):
        # The original arXiv and PubMed files wrap each sentence of a summary in these tags.
        lines = (field_text(line, what) for line in value)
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
