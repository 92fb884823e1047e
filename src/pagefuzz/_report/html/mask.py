"""The mask of the row that went wrong, as a grid of queries and keys."""

from pagefuzz._report.html.markup import Html, tag
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import layer_by_id

_MOST_QUERIES, _MOST_KEYS = 16, 40


def mask_grid(scenario: Scenario, failure: Failure) -> Html | None:
    rows = () if failure.step is None else scenario.steps[failure.step].rows
    masked = [index for index, row in enumerate(rows) if row.mask]
    if not masked:
        return None
    index = next((each for each in masked if each == failure.row), masked[0])
    row = rows[index]
    assert row.mask
    shown = [line[-_MOST_KEYS:] for line in row.mask[-_MOST_QUERIES:]]
    lines = [
        tag("tr", tag("th", position), (tag("td" + ".seen" * (bit == "1")) for bit in line))
        for position, line in enumerate(shown, row.kv_len - len(shown))
    ]
    is_cut = len(shown) < row.q_len or len(shown[0]) < len(row.mask[0])
    first_key = row.kv_len - len(shown[0])
    has_window = failure.layer is not None and layer_by_id(scenario, failure.layer).window
    caption = (
        f"Row {index}: a line for each query's position, and a column for each key "
        f"from {first_key:,} to {row.kv_len - 1:,}. A filled cell is seen."
        + " This is only the mask's last corner." * is_cut
        + " Earlier keys are all seen." * (not is_cut and first_key > 0)
        + " The layer's window applies on top." * bool(has_window)
    )
    return tag("figure", tag("div.scroll", tag("table.mask", lines)), tag("figcaption", caption))
