"""The scenario that an incident stands for."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pagefuzz._errors import BadField, within
from pagefuzz._store.incident import SWITCHES, Incident
from pagefuzz._store.incident_faults import MetadataFault, check_derived, is_fault, with_culprit
from pagefuzz._store.incident_layers import layers_of
from pagefuzz._store.incident_names import Spelling
from pagefuzz._store.incident_pages import paged, pool_keys
from pagefuzz._store.incident_steps import batches_of, steps_of
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._validate import validate

# From a scenario's fields to the incident's. The first pattern that matches is used.
_OWN_NAMES = {
    r"(steps\[\d+]\.)rows(\[\d+])\.(kv_len|q_len|request)": r"\1\3s\2",
    r"(steps\[\d+]\.)rows(\[\d+])\.pages(\[\d+])": r"\1page_tables\3\2",
    r"(steps\[\d+]\.)rows(\[\d+])\.mask(.*)": r"\1masks\2\3",
    r"(steps\[\d+]\.)rows": r"\1requests",
    r"(steps\[\d+]\.)bucket\.max_q_len": r"\1graph_max_q_len",
    r"(steps\[\d+]\.)bucket\.\w+": r"\1graph_tokens",
    r"(steps\[\d+])": r"\1.q_lens",
    r"data\.seed": "seed",
    r"(pools\[\d+]\.)pages": r"\1pool_pages",
}


def read_incident(table: dict[str, Any], folder: Path) -> tuple[Incident, Scenario]:
    """`folder` is the incident's own, where the path of its model starts."""
    spelling, incident = Spelling(), None
    try:
        incident = spelling.parsed(table)
        return incident, _scenario(incident, folder)
    except BadField as error:
        message = spelling.respelt(_in_own_words(str(error), incident) if incident else str(error))
        raise (MetadataFault if is_fault(message) else BadField)(message) from None


def _scenario(incident: Incident, folder: Path) -> Scenario:
    layers, dtype = layers_of(incident, folder)
    pools = pool_keys(incident, layers)
    batches = batches_of(incident, [each.page_size or 0 for each in pools])
    steps = steps_of(batches, len(pools), incident.padding)
    draft = Scenario(dtype=dtype, layers=layers, pools=(), steps=steps, knobs=incident.knobs)
    draft = paged(draft, pools, has_tables=batches[0].page_tables is not None)
    given = {key: getattr(incident, key) for key in ("filler", *(x.name for x in SWITCHES))}
    data = replace(
        incident.data, seed=incident.data.seed if incident.seed is None else incident.seed
    )
    scenario = replace(draft, data=data, **{k: v for k, v in given.items() if v is not None})
    try:
        validate(scenario)
    except BadField as error:
        raise with_culprit(error, scenario) from None
    for index, batch in enumerate(batches):
        with within(f"steps[{index}]."):
            check_derived(batch, scenario.steps[index], scenario)
    return scenario


def _in_own_words(message: str, incident: Incident) -> str:
    field, _, cause = message.partition(": ")
    matches = ((re.fullmatch(pattern, field), own) for pattern, own in _OWN_NAMES.items())
    field = next((match.expand(own) for match, own in matches if match), field)
    batches = incident.batches
    # Where the file does not have a key, its value came from another.
    stand_ins = {
        r"^steps$": ("kv_lens", incident.steps is None),
        r"^steps\[0]\.": ("", not incident.steps),
        r"^pools$": ("pool_pages", incident.pools is None),
        r"^pools\[\d+]\.": ("", not incident.pools),
        r"^layers\[\d+]\.": ("", all(isinstance(each, int) for each in incident.layers or ())),
        r"page_tables\[\d+]": ("page_table", all(each.page_tables is None for each in batches)),
        r"^spare_context": ("page_table", incident.spare_context is None),
    }
    for pattern, (own, applies) in stand_ins.items():
        field = re.sub(pattern, own, field) if applies else field
    return f"{field}: {cause}"
