"""The order in which a person expects a column's levels. The engine sorts words alphabetically."""

import re
from collections.abc import Sequence


def _bipolar(negative: str, positive: str) -> list[str]:
    degrees = ("extremely ", "completely ", "strongly ", "very ", "", "somewhat ", "slightly ")
    middle = [
        f"neither {positive} nor {negative}",
        f"neither {negative} nor {positive}",
        "neither",
        "neutral",
    ]
    return [*(d + negative for d in degrees), *middle, *(d + positive for d in reversed(degrees))]


_WEEKDAYS = "monday,tuesday,wednesday,thursday,friday,saturday,sunday"
_MONTHS = "january,february,march,april,may,june,july,august,september,october,november,december"
_SCALES = [
    _bipolar("disagree", "agree"),
    _bipolar("dissatisfied", "satisfied"),
    *(_bipolar("un" + word, word) for word in ("satisfied", "likely", "important", "happy")),
    *(
        scale.split(",")
        for scale in (
            "never,rarely,seldom,occasionally,sometimes,often,frequently,usually,very often,always",
            "never,yearly,quarterly,monthly,weekly,daily",
            "none,very low,low,mild,medium,moderate,high,severe,very high",
            "very poor,very bad,poor,bad,fair,average,neutral,good,very good,excellent",
            "not at all,slightly,a little,somewhat,moderately,very,a lot,extremely",
            "small,medium,large",
            _WEEKDAYS,
            _MONTHS,
        )
    ),
    *([name[:3] for name in scale.split(",")] for scale in (_WEEKDAYS, _MONTHS)),
]
_NUMBER = re.compile(r"((?:^-)?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)")
_UPPER_BOUND = ("<", "≤", "under", "below", "less than", "up to")


def natural_order(levels: Sequence[str]) -> list[int]:
    """Indices that sort the levels along a common English answer scale, or else by the numbers in them.

    Levels that are on neither, such as "Don't know", come last in the order given.
    """
    words = [level.casefold().replace("_", " ").strip() for level in levels]
    scale = max(_SCALES, key=lambda scale: len({*scale} & {*words}))
    if 2 * sum(word in scale for word in words) <= len(words):
        scale = []

    def key(index: int) -> tuple[float, ...]:
        word = words[index]
        if word in scale:
            return 0, scale.index(word)
        if found := [float(each.replace(",", "")) for each in _NUMBER.findall(word)]:
            return 1, found[0], not word.startswith(_UPPER_BOUND), *found[1:]
        return (2,)

    return sorted(range(len(levels)), key=key)
