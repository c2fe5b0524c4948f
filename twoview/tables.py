"""Tables as CSV and Markdown, in which users' names stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# What a spreadsheet would run as a formula, or rewrite as a number or a date (007, 1e5, 3-4).
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r']")
_PLAIN_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,10})(\.[0-9]{1,4})?")
_REWRITTEN = re.compile(r"[\d\s.,:/%eE+-]*\d[\s.%]*$")


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # without the mark, Excel misreads UTF-8


def as_text(name: str) -> str:
    """A leading apostrophe keeps a CSV cell text. Removing one leading apostrophe always gives the name back."""
    is_changed = _FORMULA.match(name) or _REWRITTEN.match(name)
    return "'" + name if is_changed and not _PLAIN_DECIMAL.fullmatch(name) else name


def as_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(escaped, header)), ["---"] * len(header), *(list(map(escaped, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escaped(text: str) -> str:
    """One line in which nothing is markup. An underscore inside a word is none."""
    printable = text.encode("utf-8", "backslashreplace").decode()
    return re.sub(r"[\\|`*<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(printable.split()))
