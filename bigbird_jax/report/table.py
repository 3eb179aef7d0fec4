"""Columns of plain text. The benchmarks print with it, and may need nothing but JAX's own stack."""


def align(rows: list[list[str]]) -> list[str]:
    """The rows as lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([x[0].ljust(widths[0]), *map(str.rjust, x[1:], widths[1:])]) for x in rows]
