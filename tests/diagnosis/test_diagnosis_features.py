"""Faults in ALiBi, masks, FP8 and latent caches, and other faults where those are present."""

from random import Random

import pytest
import torch
from faulty import PLAIN, always, batch, masked, said, verdict_of, without

from pagefuzz.scenario import Data

SLOPES = (0.25, 0.0625, 0.125, 0.5)
FP8 = {"cache_dtype": "float8_e4m3fn", "k_scale": 0.5, "v_scale": 1.5}
LATENT = {"head_dim": 80, "v_head_dim": 64, "latent": True}
TREE, OTHER_TREE = "1000 0100 1010 0101", "1000 1100 0010 0011"


def tree(kv_len=12, data=PLAIN, **fields):
    return masked(batch((4, kv_len), data=data, **fields), TREE)


def causal(mask, row):
    return torch.ones_like(mask).tril(row.kv_len - len(mask))


def windowed_by_index(mask, row):
    return mask & ~causal(mask, row).tril(row.kv_len - len(mask) - row.call.window)


def narrowed(slots):
    def hook(cache, row):
        cache = cache.clone()
        cache[:, slots, :, 64:] = 0
        return cache

    return hook


def scaled(factor):
    return lambda value, row: value * factor


def as_e4m3(cache, row):
    return cache.view(torch.float8_e4m3fn)


def late_keys_heavier(weights, row):
    weights = weights * (1 + 2 * (row.keys >= 16))
    return weights / weights.sum(-1, keepdim=True)


ALIBI = batch((1, 40), data=PLAIN, alibi=SLOPES)
QUANTIZED = batch((1, 40), data=PLAIN, **FP8)
CASES = {
    "option_ignored: ignored its ALiBi slope": (ALIBI, {"alibi": scaled(0)}),
    "option_ignored: used the ALiBi slope of head 0": (
        ALIBI,
        {"alibi": lambda slopes, row: slopes[:1].repeat(4)},
    ),
    "option_ignored: gave its ALiBi slope the wrong sign": (
        batch((3, 40), data=PLAIN, alibi=SLOPES),
        {"alibi": scaled(-1)},
    ),
    # For one query, distances from position 0 give the same weights as the wrong sign.
    "option_ignored: used the wrong ALiBi slope, or used the wrong distances": (
        ALIBI,
        {"alibi": scaled(-1)},
    ),
    "option_ignored: used an ALiBi slope of about 0.1, not 0.25": (
        batch((3, 40), data=PLAIN, q_heads=1, alibi=(0.25,)),
        {"alibi": scaled(0.4)},
    ),
    "option_ignored: measured its ALiBi distances from position 0, not 2": (
        batch((2, 4), data=PLAIN, alibi=SLOPES),
        {"origins": lambda positions, row: positions - 2},
    ),
    "missed_keys: did not see position 37, in slot 5 of page 3": (
        ALIBI,
        {"keys": without((37, 37))},
    ),
    "wrong_scale: used a scale of 1, not 0.125": (ALIBI, {"scale": always(1.0)}),
    "option_ignored: ignored its k_scale of 0.5": (QUANTIZED, {"k_scale": always(1)}),
    "option_ignored: ignored its k_scale of 0.5 and its v_scale of 1.5": (
        QUANTIZED,
        {"k_scale": always(1), "v_scale": always(1)},
    ),
    # With one key, nothing shows what became of the K scale.
    "option_ignored: ignored its v_scale of 1.5": (
        batch((1, 1), **FP8),
        {"k_scale": always(1), "v_scale": always(1)},
    ),
    "wrong_scale: used a k_scale of 1.5 (its v_scale), not 0.5, and a v_scale of 0.5 "
    "(its k_scale), not 1.5": (QUANTIZED, {"k_scale": always(1.5), "v_scale": always(0.5)}),
    "wrong_scale: applied its v_scale of 1.5 to a cache that is not quantized": (
        batch((1, 40), k_scale=0.5, v_scale=1.5),
        {"v_scale": always(1.5)},
    ),
    "wrong_layout: read its float8_e5m2 cache as float8_e4m3fn": (
        batch((1, 40), cache_dtype="float8_e5m2"),
        {"k_cache": as_e4m3, "v_cache": as_e4m3},
    ),
    "wrong_layout: took V from the last 64 channels of K, not the first": (
        batch((1, 40), **LATENT),
        {"v_cache": lambda _, row: row.call.k_cache[..., 16:]},
    ),
    "wrong_layout: summed q·k over the first 64 of 80 channels": (
        batch((1, 40), **LATENT),
        {"q": lambda q, row: q * (torch.arange(80) < 64)},
    ),
    "wrong_layout: summed q·k over the first 64 of 80 channels for its cached keys": (
        batch((8, 16), data=PLAIN, head_dim=80, v_head_dim=64),
        {"k_cache": narrowed(slice(0, 8))},
    ),
    "wrong_layout: summed q·k over the first 64 of 80 channels for its new keys": (
        batch((8, 16), data=PLAIN, head_dim=80, v_head_dim=64),
        {"k_cache": narrowed(slice(8, 16))},
    ),
    "wrong_merge: merged positions 0 and 1 to 39 with the wrong weights, "
    "or used a wrong logit for one key": (
        batch((1, 40), data=PLAIN),
        {"logits": lambda logits, row: logits + 3 * (row.keys == 0)},
    ),
    "missed_keys: did not see position 3, in slot 3 of page 1": (tree(), {"keys": without((3, 3))}),
    "wrong_merge: merged positions 0 to 15 and 16 to 39 with the wrong weights": (
        masked(batch((1, 40), data=PLAIN), "1100000111"),
        {"weights": late_keys_heavier},
    ),
}
MASK_CASES = {
    "the causal rule in place of its mask": ("option_ignored", tree(), causal),
    "the causal rule on top of its mask": (
        "missed_keys",
        masked(batch((3, 12), data=PLAIN), "101 011 101"),
        lambda mask, row: mask & causal(mask, row),
    ),
    "a window that counts by index, not by depth": (
        "missed_keys",
        tree(window=6),
        windowed_by_index,
    ),
    "row 0's mask": (
        "saw_masked_keys",
        masked(batch((4, 12), (4, 12), data=PLAIN), OTHER_TREE, "1000 0100 0010 0001"),
        lambda mask, row: row.call.mask[:4],
    ),
}


@pytest.mark.parametrize("expected", CASES)
def test_sentence(expected):
    scenario, hooks = CASES[expected]
    kind, text = said(scenario, **hooks)
    assert f"{kind}: {text.split(', head ', 1)[1][2:]}" == expected


@pytest.mark.parametrize("cause", MASK_CASES)
def test_a_wrong_mask_is_named(cause):
    true_kind, scenario, hook = MASK_CASES[cause]
    kind, text = said(scenario, mask=hook)
    assert (kind, text.partition("; this is the answer for ")[2]) == (true_kind, cause)
    assert ("which its mask hides" in text) == (kind != "missed_keys")


def noisy(logits, row):
    return logits + torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))


TWO_SLOPES = {"alibi": (0.5, 0.0625)}
# Each fault, the kinds that are true of it, and the layer that it needs.
FAULTS = [
    ({"alibi": scaled(0)}, {"option_ignored"}, TWO_SLOPES),
    ({"alibi": scaled(2.3)}, {"option_ignored"}, TWO_SLOPES),
    ({"alibi": lambda slopes, row: slopes.flip(0)}, {"option_ignored"}, TWO_SLOPES),
    ({"scale": scaled(0.6)}, {"wrong_scale"}, TWO_SLOPES),
    ({"logits": noisy}, set(), TWO_SLOPES),
    ({"k_scale": always(1)}, {"option_ignored"}, FP8),
    ({"scale": scaled(0.6)}, {"wrong_scale"}, FP8),
    ({"logits": noisy}, set(), FP8),
]


@pytest.mark.parametrize(("hooks", "true_kinds", "layer"), FAULTS)
def test_small_cases_get_no_false_kind(hooks, true_kinds, layer):
    rng, kinds = Random(0), set()
    for seed in range(6):
        lengths = (rng.choice((1, 2)), rng.choice((2, 3, 4, 17, 33)))
        data = Data(seed=seed, queries=rng.choice(("aimed", "plain")))
        scenario = batch(lengths, data=data, q_heads=2, **layer)
        found = (each.diagnosis for each in verdict_of(scenario, **hooks).failures)
        kinds |= {each.kind for each in found if each}
    assert kinds == true_kinds
