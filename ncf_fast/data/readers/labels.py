"""Find the rows that say "no", such as a label of 0, a dislike or an impression."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...common.messages import listed, option, shown
from ..arrays import as_words, distinct_values, to_arrow
from .columns import USUAL_NAMES, plain_name
from .looks import looks_like_events, looks_like_labels
from .source import Input

_NEGATIVE_EVENT = (
    r"impression|(dis|un)liked?|thumbs?down|downvoted?|skip(ped)?|hide|removefromcart"
    r"|not?(click(ed)?|interested|recommended)"
)
_NO = rf"-[0-9.]+|0|false|f|no|n|down|negative|{_NEGATIVE_EVENT}"
_LABEL_NAMES = (
    r"label|clk|click(s|ed)?|liked?|purchased?|bought|buy|ordered|converted|conversion|reward"
    r"|positive|relevant|relevance|watched|engaged|recommend(ed)?|votedup|upvoted?|thumbs?(up)?"
)
# These may also hold stars, counts or prose, where a 0 or a "no" is no verdict.
_SCORE_NAMES = "|".join(
    [*USUAL_NAMES["rating"], "y|target|vote|feedback|response|reaction|interaction"]
)
# Column names, and the values that say "no" under them.
_NO_BY_NAME = {
    f"{_LABEL_NAMES}|{_SCORE_NAMES}": _NO,
    "disliked?|skip(ped)?|downvoted?|notinterested": "1|true|t|yes|y",
    "|".join(USUAL_NAMES["event"]): _NEGATIVE_EVENT,
}
_MOST_WORDS = 20  # A column with more holds prose.
_MOST_UNNAMED = 50  # Columns that are judged by their values alone.
_ADVICE = f"pass the one that decides as {option('label')}, or label=False (--no-label) for none"


def label_columns(source: Input, positions: dict[str, int]) -> list[int]:
    """The free columns that may say "no", going by their names and first values."""
    found, taken = [], [at for role, at in positions.items() if role != "weight"]
    for at in (at for at in range(len(source.names)) if at not in taken):
        if _negative_pattern(source, at) is not None:
            if not _is_no_label(source, at, source.first_values(at)):
                found.append(at)
        elif at >= _MOST_UNNAMED or at in positions.values():
            continue
        elif looks_like_events(values := source.first_values(at)):
            found.append(at)
        elif not source.has_header and looks_like_labels(values):
            raise ValueError(f"column {at} may say which rows are positives; {_ADVICE}")
    return found


def label_masks(source: Input, columns: dict[int, Any], is_named: bool) -> dict[str, np.ndarray]:
    """Mark the rows that do not say "no", under a phrase for those that do."""
    tests = {}
    for at, values in columns.items():
        spellings, places = distinct_values(to_arrow(values, "labels"))
        words = pc.utf8_lower(as_words(pa.chunked_array([spellings])))
        words = pc.replace_substring_regex(words, r"[\s_]|\b-|,0+$", "")
        pattern = _negative_pattern(source, at) or (_NO if is_named else _NEGATIVE_EVENT)
        says_no = pc.match_substring_regex(words, f"^({pattern})$").fill_null(False)
        distinct = [word for word in words.unique()[: _MOST_WORDS + 2].to_pylist() if word]
        is_unrated = distinct == ["0"] and _has_name(source, at, _SCORE_NAMES)
        if pc.any(says_no).as_py() and (
            is_named or not (is_unrated or _is_no_label(source, at, distinct))
        ):
            name = shown(source.names[at]) if source.has_header else at
            said = listed(spellings.filter(says_no).to_pylist())
            reason = f"whose column {name} says no ({said}); label=False (--no-label) keeps them"
            tests[reason] = ~np.append(says_no, False)[places]  # The spare slot serves place -1.
            if not np.array_equal(tests[reason], next(iter(tests.values()))):
                raise ValueError(
                    f"column {name} and an earlier one say no to other rows; {_ADVICE}"
                )
    return tests


def _has_name(source: Input, position: int, names: str) -> bool:
    name = source.names[position] if source.has_header else {2: "rating"}.get(position, "")
    return re.fullmatch(f"(is|has|was)?({names})", plain_name(name)) is not None


def _negative_pattern(source: Input, position: int) -> str | None:
    return next(
        (no for names, no in _NO_BY_NAME.items() if _has_name(source, position, names)), None
    )


def _is_no_label(source: Input, position: int, values: list[str]) -> bool:
    if any(value.startswith(("[", "{")) for value in values):
        return True
    numbers = [value for value in values if re.match(r"-?\d", value)]
    is_graded = any(not re.fullmatch(r"(-1|0|1)([.,]0+)?", number) for number in numbers)
    return _has_name(source, position, _SCORE_NAMES) and (
        is_graded or len(set(values)) > _MOST_WORDS
    )
