"""Phrases that checks and diagnoses share."""

from pagefuzz.scenario import Scenario


def slot_owner(scenario: Scenario, step: int, pool_index: int, page: int, slot: int) -> str:
    """A clause that follows "slot 5 of page 7, "."""
    pool = scenario.pools[pool_index]
    if page == pool.scratch_page:
        return "the scratch page"
    for row in scenario.steps[step].rows:
        if page in row.pages[pool_index]:
            position = row.pages[pool_index].index(page) * pool.page_size + slot
            if position >= row.kv_len:
                return f"past the end of request {row.request}"
            return f"which request {row.request} owns (position {position})"
    return "which no row of this step owns"
