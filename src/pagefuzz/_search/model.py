"""What a backend makes of a user's model: whether it takes it, and which defects it can meet."""

import re
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz._narrowing import narrowed
from pagefuzz._search.events import KnownRisk, ModelFacts
from pagefuzz._search.job import Job
from pagefuzz._store import conditions
from pagefuzz._store.ledger import Defect
from pagefuzz._store.model_fit import Fit, Layers, fit_model
from pagefuzz._verdict import OPT_IN_CHECKS
from pagefuzz._worker.messages import Unavailable
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Layer, Scenario, Supports
from pagefuzz.scenario._facts import Facts, layer_facts
from pagefuzz.scenario._simple import one_step

NOT_TAKEN = "it does not take the model"
# Of a layer's facts, those that the engine or the data decides.
_NOT_THE_MODELS = re.compile("pool_.*|page.*|layout|storage|qk_shift|cache_scales|layer")


def declared_fit(job: Job, declared: Supports) -> tuple[Supports, Fit]:
    """Raises Unavailable, so that a backend which the user did not name is only skipped."""
    try:
        supports = narrowed(declared, job.settings)[0]
        size = job.settings.tensor_parallel_size
        return supports, fit_model(job.model or (), supports, declared, size)
    except (Unavailable, UsageError) as reason:
        cause = str(reason).removeprefix("cannot test the model: ")
        raise Unavailable(f"{NOT_TAKEN}: {cause}") from None


def tried_fit(worker: Worker, job: Job, is_off_limits: Callable[[Scenario], bool]) -> Fit:
    """An adapter may also refuse a kind of layer as it runs, and be clean on the others alone."""
    supports, fit = declared_fit(job, worker.info.supports)

    def refusals(model: Layers) -> Iterator[str]:
        for layer in _kinds(model):
            plain = _plain(replace(layer, shares_cache=None), supports)
            if not is_off_limits(plain) and (reason := worker.run(plain).refusal):
                yield f"the adapter refuses layer {layer.id}: {reason}"

    for model in fit.models:
        if not (reason := next(refusals(model), None)):
            return fit
    raise Unavailable(f"{NOT_TAKEN}: {reason}")


def model_facts(fit: Fit, defects: Iterable[Defect], supports: Supports, job: Job) -> ModelFacts:
    limits = [f"not {each.partition(': ')[0]}" for each in fit.not_tested]
    if most := supports.max_q_len:
        limits.append("decode only" if most == 1 else f"at most {most} queries a row")
    return ModelFacts(tuple(_risks(defects, fit, supports, job)), tuple(limits))


def _risks(
    defects: Iterable[Defect], fit: Fit, supports: Supports, job: Job
) -> Iterator[KnownRisk]:
    """The entries whose conditions some layer of the model does not rule out."""
    settled = [_settled(x, supports, job) for model in fit.models for x in _kinds(model)]
    settled = [facts | {"dtype": str(dtype)} for facts in settled for dtype in supports.dtypes]
    unasked = set(OPT_IN_CHECKS) - set(job.settings.checks)
    for defect in (each for each in defects if not unasked.issuperset(each.checks)):
        for facts in settled:
            left = tuple(x for x in defect.when if not conditions.facts_in(x) <= facts.keys())
            if conditions.all_hold((each for each in defect.when if each not in left), facts):
                yield KnownRisk(defect.id, defect.summary, left)
                break


def _kinds(model: Layers) -> Iterable[Layer]:
    kinds = {(x.pool, x.shares_cache is None): x for x in reversed(model) if x.kv_heads}
    return reversed(kinds.values())


def _plain(layer: Layer, supports: Supports) -> Scenario:
    return one_step(supports, layer=replace(layer, pool=0))


def _settled(layer: Layer, supports: Supports, job: Job) -> Facts:
    """The facts that hold of every call of this layer."""
    facts = layer_facts(_plain(layer, supports), replace(layer, pool=0))
    facts = {name: each for name, each in facts.items() if not _NOT_THE_MODELS.fullmatch(name)}
    if job.settings.page_size:
        facts["page_size"] = job.settings.page_size
    # A tree of drafts hides later keys too.
    return facts | ({"sees_later_keys": False} if layer.causal else {})
