"""What the first values of a column look like. Each test takes them as text, with none empty."""

import re
from collections import Counter
from itertools import pairwise

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DAY = (
    r"(19|20)\d\d[-/.]\d\d?[-/.]\d\d?|[0-3]?\d[-/.][0-3]?\d[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d"
    rf"|([a-z]{{3}},? )?(\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|{_MONTH} +\d\d?(, \d{{4}}|(?= \d\d:)))"
)
_DATE = rf"({_DAY})([ T]\d\d?:\d\d.{{0,30}})?|\d\d?:\d\d:\d\d"
_EVENTS = re.compile(
    r"pv|fav|buy|play|skip|search|transaction|order|checkout|(dis|un)?like|click(ed|out)?"
    r"|(page|product|item)?.?view(ed)?|impression|purchased?|(add.?to.?|remove.?from.?)?cart"
)
# From 1989 to 2033, which leaves out numbers such as 2024013109, a date and an hour.
_UNIX_SECONDS = (6 * 10**8, 2 * 10**9)


def _all_match(pattern: str, values: list[str]) -> bool:
    return bool(values) and all(re.fullmatch(pattern, value, re.IGNORECASE) for value in values)


def looks_like_dates(values: list[str]) -> bool:
    """Whether most are dates, as a few may be placeholders."""
    return sum(_all_match(_DATE, [value]) for value in values) > len(values) / 2


def ticks_per_second(number: float) -> int | None:
    """The unit in which a number is a likely Unix time, if there is one."""
    earliest, latest = _UNIX_SECONDS
    return next((n for n in (1, 10**3, 10**6, 10**9) if earliest <= number / n < latest), None)


def looks_like_unix_times(values: list[str]) -> bool:
    are_numbers = _all_match(r"[1-9][0-9]{8,18}(\.[0-9]+)?", values)
    return are_numbers and all(ticks_per_second(float(value)) for value in values)


def looks_like_times(values: list[str]) -> bool:
    return looks_like_dates(values) or looks_like_unix_times(values)


def looks_like_fractions(values: list[str]) -> bool:
    return _all_match(r"-?\d+(\.\d+)?", values) and not _all_match(r"-?\d+(\.0+)?", values)


def looks_like_ratings(values: list[str]) -> bool:
    return _all_match(r"[1-5](\.0)?", values)


def looks_like_ids(values: list[str]) -> bool:
    """Whether they are codes, and not words, times or ratings."""
    is_measure = looks_like_times(values) or looks_like_fractions(values)
    are_small = _all_match(r"-?(\d|10)([.,]\d+)?", values)
    return _all_match(r".*\d.*", values) and not is_measure and not are_small


def looks_like_names(values: list[str]) -> bool:
    are_words = _all_match(r".*[^\W\d].*", values) and len(set(values)) > 2
    return are_words and not looks_like_times(values) and not looks_like_events(values)


def looks_like_row_numbers(values: list[str]) -> bool:
    if len(values) < 3 or not _all_match(r"[0-9]{1,9}", values):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(values)}
    return steps == {1} or (min(steps) > 0 and len(values) >= 20)  # A filter leaves gaps.


def looks_like_labels(values: list[str]) -> bool:
    return len(set(values)) == 2 and _all_match(r"(-1|0|1)(\.0)?|true|false", values)


def looks_like_events(values: list[str]) -> bool:
    distinct = {value.lower() for value in values}
    known = sum(bool(_EVENTS.fullmatch(value)) for value in distinct)
    return len(distinct) > 1 and known >= len(distinct) / 2


def looks_like_lists(values: list[str]) -> bool:
    """Whether cells hold several ids each, and not one name of several words."""
    lists = [re.split(r"[\s,;|]+", value) for value in values]
    if not values or sum(len(words) > 1 for words in lists) < len(values) / 5:
        return False
    if _all_match(r"\[.*\]", values):
        return True
    if not all(re.search(r"\d", word) for words in lists for word in words):
        lists = [re.split(r" *[,;|] *", value) for value in values]
        firsts = {words[0] for words in lists}
        return _lengths_vary(lists) and any(firsts.intersection(words[1:]) for words in lists)
    if _all_match(r"\d{1,3}([\s,]\d{3})*", values):
        # These may be one number with its thousands marked.
        return _lengths_vary(lists) and all(len(words[0]) == 3 for words in lists)
    shapes = {re.sub(r"\d+", "0", word) for words in lists for word in words}
    return _lengths_vary(lists) or (len(shapes) == 1 and _all_match(r".*[a-z].*", [*shapes]))


def _lengths_vary(lists: list[list[str]]) -> bool:
    return max(Counter(map(len, lists)).values()) < 0.8 * len(lists)
