"""Numbers as people write them, with either decimal mark and with thousands separators."""

import pyarrow as pa
import pyarrow.compute as pc

EXACT_INTEGERS = 2**53  # float64 holds every integer up to here
PROBE_CELLS = 64  # a cast that fails is slow, so it is tried on a few cells first

SIGN = "[-+−]?"
SPACERS = " '’\u00a0\u2009\u202f"


def _pattern(decimal: str, grouping: str) -> str:
    ungrouped = rf"(?:[0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    thousands = rf"[1-9][0-9]{{0,2}}(?:[{grouping}{SPACERS}][0-9]{{3}})+"
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if grouping == "," else ""
    return rf"^{SIGN}(?:{ungrouped}|(?:{thousands}{lakhs})(?:[{decimal}][0-9]*)?)$"


NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}  # by decimal mark
PLAIN_NUMBER = r"^[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$"
TWO_READINGS = rf"^{SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"  # 1,234 or 1.234
INFINITY = r"(?i)^[-+]?inf(?:inity)?$"
LEADING_ZERO = r"^0[0-9]+$"


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern)


def keep_where(mask: pa.Array, cells: pa.Array) -> pa.Array:
    """The cells, null where the mask is not true."""
    return pc.if_else(mask, cells, pa.scalar(None, cells.type))


def cast_or_none(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        cells[:PROBE_CELLS].cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def clean_numbers(text: pa.Array, decimal: str) -> pa.Array | None:
    """The fast path: the numbers, if every cell is one as a program writes it and none is an identifier."""
    if decimal == ",":
        if pc.match_substring(text, ".").true_count:
            return None
        text = pc.replace_substring(text, ",", ".")
    numbers = cast_or_none(text, pa.int64())
    if numbers is None:
        numbers = cast_or_none(text, pa.float64())
    if numbers is None or numbers.null_count == len(numbers):
        return numbers
    low, high = (end.as_py() for end in pc.min_max(numbers).values())
    if not -EXACT_INTEGERS < low <= high < EXACT_INTEGERS or pc.any(pc.is_nan(numbers)).as_py():
        return None
    # Between "00" and "1" sort the cells that start as 007 or 0x1F do.
    return None if pc.any(pc.and_(pc.greater_equal(text, "00"), pc.less(text, "1"))).as_py() else numbers


def parse_numbers(text: pa.Array, decimal: str) -> pa.Array:
    """int64 or float64; null for what is not a number with this decimal mark."""
    if (numbers := clean_numbers(text, decimal)) is not None:
        return numbers
    text = keep_where(pc.and_not(matches(text, NUMBER[decimal]), matches(text, LEADING_ZERO)), text)
    text = pc.replace_substring_regex(text, f"[{',' if decimal == '.' else '.'}{SPACERS}]", "")
    return pc.replace_substring(pc.replace_substring(text, "−", "-"), ",", ".").cast(pa.float64())
