"""The mask of the row that went wrong, as a grid of queries and keys."""

from pagefuzz._report.html.markup import Html, tag
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._features import MAX_CONTEXT, features_of
from pagefuzz.scenario._geometry import layer_by_id

_MOST_QUERIES, _MOST_KEYS = 17, 40


def mask_grid(scenario: Scenario, failure: Failure) -> Html | None:
    rows = () if failure.step is None else scenario.steps[failure.step].rows
    masked = [index for index, row in enumerate(rows) if row.mask]
    if not masked:
        return None
    index = next((each for each in masked if each == failure.row), masked[0])
    row, mask = rows[index], rows[index].mask
    assert mask
    query = failure.position if index == failure.row else None
    key = failure.diagnosis.position if failure.diagnosis and query is not None else None
    all_queries, all_keys = (range(row.kv_len - len(each), row.kv_len) for each in (mask, mask[0]))
    queries = _around(query, all_queries, _MOST_QUERIES)
    keys = _around(query if key is None else key, all_keys, _MOST_KEYS)

    def line(at: int) -> Html:
        bits = mask[at - row.kv_len]
        cells = (tag("td" + ".seen" * (bits[each - row.kv_len] == "1")) for each in keys)
        return tag("tr", tag("th" + ".marked" * (at == query), at), cells)

    is_cut = (queries, keys) != (all_queries, all_keys)
    features = () if failure.layer is None else features_of(layer_by_id(scenario, failure.layer))
    # Those measured in keys, such as a window.
    spans = [each.noun for each in features if each.limits == (1, MAX_CONTEXT)]
    caption = (
        f"Row {index}: a line for each query's position, and a column for each key "
        f"from {keys[0]:,} to {keys[-1]:,}. A filled cell is seen."
        + " This is only a part of the mask." * is_cut
        + " Earlier keys are all seen." * (not is_cut and keys[0] > 0)
        + "".join(f" The layer's {noun} applies on top." for noun in spans)
        + " The worst query is marked." * (query in queries)
    )
    grid = tag("table.mask", map(line, queries))
    return tag("figure", tag("div.scroll", grid), tag("figcaption", caption))


def _around(centre: int | None, whole: range, most: int) -> range:
    """With no centre, the end."""
    start = whole.stop if centre is None else centre - most // 2
    return whole[max(0, min(start, whole.stop - most) - whole.start) :][:most]
