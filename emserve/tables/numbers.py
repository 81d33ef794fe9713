"""Numbers as people write them, with either decimal mark, thousands separators, a currency or a percent sign."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

EXACT_INTEGERS = 2**53  # float64 holds every integer up to here
PROBE_CELLS = 64  # a cast that fails is slow, so it is tried on a few cells first

SIGN = "[-+−–]?"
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
CHOICES = r"^[1-9][0-9]?(?:,[1-9][0-9]?)+$"  # "1,2": a decimal, or the boxes that someone ticked

_CURRENCY = "(?:US|[ACR])?[$]|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr|zł|Kč"
_GAP = "[ \u00a0\u202f]"
SIGNS = f"%|{_CURRENCY}"
# Symbols that are the same in every language. Another word is a unit only where a whole column has it.
UNIT = (
    r"(?:[kcdmµμunMG]?(?:m|g|[lL]|Hz|Pa|Wh?|V|J|mol)|[mµμn]?s|min|h|[kKMGT]i?B|°[CF]?|℃|lbs?|oz|ft|kcal|ppm|dB)"
    rf"[²³]?(?:/[A-Za-zµμ]+[²³23]?)?|{SIGNS}"
)
# What statistical tables put after a provisional or estimated number. None of it is a unit or a magnitude.
FLAG = r" (?:[bcdefinpruzEPR]|[bcdep][deipu]{1,2})| ?(?:[*†‡]{1,3}|\([a-z]\)|\[[a-z]\])"
_SUFFIXED = (
    rf"^(?P<digits>{SIGN}[.,]?[0-9](?:[0-9.,{SPACERS}]*[0-9])?)"
    rf"(?P<suffix>{FLAG}|{_GAP}?(?:{UNIT})|{_GAP}(?:[\p{{Ll}}\p{{Lo}}][\pL/²³]{{0,15}}|\p{{Lu}}))$"
)
# Arrow compiles a pattern at each call, and one with classes of Unicode letters takes 10 ms. This one is quick.
_MAY_BE_SUFFIXED = rf"^{SIGN}[.,]?[0-9](?:.*[^0-9]|.*/[^0-9]+[23])$"
_POWERS = {"k": "e3", " k": "e3", "K": "e3", "M": "e6", "B": "e9", "T": "e12"}
MAY_BE_AMOUNT = rf"{SIGNS}|[0-9](?:[kKMBT]| k)$|^\(|[.,][0-9]+-$"
_NIL = rf"^((?:{_CURRENCY}){_GAP}*)-$|^-({_GAP}*(?:{_CURRENCY}))$"  # 0 in a spreadsheet's accounting format
# -$1.2M, $-5, 5 €, 0.25%, or a loss as accounts write it: (5), ($5), $ (5), (5)%, 5.00-.
AMOUNT = (
    rf"^(?P<loss>\()?(?P<sign>{SIGN})(?:(?P<before>{_CURRENCY}){_GAP}*)?(?P<inner>\()?"
    rf"(?P<digits>{SIGN}[.,]?[0-9](?:[0-9.,{SPACERS}]*[0-9])?)(?P<power>[kKMBT]| k)?(?P<inner_end>[-)])?"
    rf"(?:{_GAP}?(?P<after>%|{_CURRENCY}))?(?P<loss_end>\))?$"
)


def matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern)


@cache
def scalar(value: str | None, kind: pa.DataType | None = None) -> pa.Scalar:
    """For constants. To convert one costs more than to use it on a short column."""
    return pa.scalar(value, kind)


def keep_where(mask: pa.Array, cells: pa.Array) -> pa.Array:
    """The cells, null where the mask is not true."""
    return pc.if_else(mask, cells, scalar(None, cells.type))


def cast_or_none(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        if len(cells) > PROBE_CELLS:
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
    has_nan = pa.types.is_floating(numbers.type) and pc.is_nan(numbers).true_count
    if has_nan or not -EXACT_INTEGERS < low <= high < EXACT_INTEGERS:
        return None
    # Between "00" and "1" sort the cells that start as 007 or 0x1F do.
    is_padded = pc.and_(pc.greater_equal(text, scalar("00")), pc.less(text, scalar("1")))
    return None if is_padded.true_count else numbers


class Amounts(NamedTuple):
    """Cells taken apart. One that is no amount is all `digits`."""

    digits: pa.Array  # with their sign
    unit: pa.Array  # %, a currency's sign, another unit, a flag, or ""
    exponent: pa.Array  # "e6" for M, or ""
    is_loss: pa.Array  # in parentheses, or with the minus last


def split_amounts(text: pa.Array) -> Amounts | None:
    """None if no cell has a unit, a flag, K, M, B or T, or an accountant's minus."""
    amounts = _split_money(text)
    digits = amounts.digits if amounts else text
    if not matches(digits, _MAY_BE_SUFFIXED).true_count:
        return amounts
    suffixed = pc.extract_regex(digits, _SUFFIXED)
    if suffixed.null_count == len(text):
        return amounts
    blank = pa.repeat("", len(text))
    amounts = amounts or Amounts(text, blank, blank, pa.repeat(False, len(text)))
    digits, suffix = suffixed.flatten()
    unit = pc.coalesce(pc.utf8_ltrim(suffix, SPACERS), amounts.unit)
    return amounts._replace(digits=pc.coalesce(digits, amounts.digits), unit=unit)


def _split_money(text: pa.Array) -> Amounts | None:
    candidates = keep_where(matches(text, MAY_BE_AMOUNT), text)
    if candidates.null_count == len(candidates):
        return None
    candidates = pc.replace_substring_regex(candidates, _NIL, r"\10\2")
    parts = pc.extract_regex(candidates, AMOUNT)
    if parts.null_count == len(parts):
        return None
    loss, sign, before, inner, digits, power, inner_end, after, loss_end = parts.flatten()
    minus = pc.binary_join_element_wise(loss, inner, inner_end, loss_end, "")
    is_amount = pc.is_in(minus, pa.array(["", "()", "-"]))
    signed = pc.binary_join_element_wise(pc.if_else(pc.equal(minus, ""), "", "-"), sign, digits, "")
    exponent = pa.array(_POWERS.values()).take(pc.index_in(power, pa.array(_POWERS)))
    return Amounts(
        pc.coalesce(keep_where(is_amount, signed), text),
        keep_where(is_amount, pc.binary_join_element_wise(before, after, "")).fill_null(""),
        exponent.fill_null(""),
        pc.and_(is_amount, pc.not_equal(minus, "").fill_null(False)),
    )


def parse_numbers(text: pa.Array, decimal: str, units: Sequence[str] | None = ()) -> pa.Array:
    """int64 or float64; null for what is not a number with this decimal mark, or has another unit.

    `units` None takes any.
    """
    if (numbers := clean_numbers(text, decimal)) is not None:
        return numbers
    if amounts := split_amounts(text):
        text = amounts.digits
        if units is not None:
            text = keep_where(pc.is_in(amounts.unit, pa.array(["", *units])), text)
    text = keep_where(pc.and_not(matches(text, NUMBER[decimal]), matches(text, LEADING_ZERO)), text)
    text = pc.replace_substring_regex(text, f"[{',' if decimal == '.' else '.'}{SPACERS}]", "")
    if amounts:  # as an exponent, since multiplying could miss the nearest float
        text = pc.binary_join_element_wise(text, amounts.exponent, "")
    return pc.replace_substring(pc.replace_substring_regex(text, "[−–]", "-"), ",", ".").cast(pa.float64())
