"""What a server meets within the hour, each as a test on a scenario."""

from collections import Counter
from itertools import pairwise

from input_classes import any_step, any_two_steps, layers, live, tokens

from pagefuzz.scenario._geometry import common_pages


def heads(s):
    return max(layer.q_heads for layer in layers(s))


def longest(step):
    return max(row.kv_len for row in step.rows)


def rows_past(step, kv_len):
    return sum(row.kv_len >= kv_len for row in step.rows)


def wide(holds, q_heads=32):
    return lambda s: heads(s) >= q_heads and any_step(holds)(s)


def of_8_kv_heads(holds):
    return lambda s: any(layer.kv_heads >= 8 for layer in s.layers) and any_step(holds)(s)


def as_wide_as_8b(holds):
    def is_wide(layer):
        return layer.q_heads >= 32 and layer.kv_heads >= 8 and layer.head_dim >= 128

    return lambda s: any(map(is_wide, layers(s))) and any_step(holds)(s)


def prefill_between_replays(s):
    threes = zip(s.steps, s.steps[1:], s.steps[2:], strict=False)
    return any(
        a.bucket and a.bucket == c.bucket and not b.bucket and tokens(b.rows) > 8192
        for a, b, c in threes
    )


def splits_between(low, high):
    def holds(s):
        products = (len(step.rows) * heads(s) for step in s.steps if longest(step) > 4096)
        return any(low < product <= high for product in products)

    return holds


def lifetimes(s):
    return Counter(row.request for step in s.steps for row in live(step))


def most_owners_of_a_page(s):
    owned = {(row.pages[0][-1], row.request) for step in s.steps for row in live(step)}
    return max(Counter(page for page, _ in owned).values())


def preemptions(s):
    cached, count = {}, 0
    for row in (row for step in s.steps for row in live(step)):
        count += row.q_len == row.kv_len < cached.get(row.request, 0)
        cached[row.request] = row.kv_len
    return count


def longest_absence(s):
    seen, most = {}, 0
    for number, step in enumerate(s.steps):
        for row in live(step):
            most = max(most, number - seen.get(row.request, number))
            seen[row.request] = number
    return most


def longest_plain_decode(s):
    runs, most = {}, 0
    for step in s.steps:
        runs = {row.request: runs.get(row.request, 0) + 1 for row in live(step) if row.q_len == 1}
        most = max([most, *runs.values()])
    return most


def whole_batch_shares(rows, keys):
    def holds(s):
        steps = (step for step in s.steps if len(live(step)) >= rows)
        return any(common_pages(step, 0) * s.pools[0].page_size >= keys for step in steps)

    return holds


def kinds(s):
    return [(x.q_heads, x.kv_heads, x.head_dim, x.window, x.pool) for x in s.layers]


def changes_of_kind(s):
    return sum(a != b for a, b in pairwise(kinds(s)))


def q_lens(step):
    return [row.q_len for row in step.rows]


def kv_lens(step):
    return [row.kv_len for row in step.rows]


def is_ragged(step):
    return len(set(q_lens(step))) > 1


def equal_totals(of):
    def holds(a, b):
        return len(a.rows) == len(b.rows) > 2 and of(a) != of(b) and sum(of(a)) == sum(of(b))

    return any_two_steps(holds)


SIZES = {
    "32 heads, 32 rows of 1,024 keys": wide(lambda step: rows_past(step, 1024) >= 32),
    "64 heads, 64 rows, 4,096 keys": wide(lambda x: len(x.rows) >= 64 and longest(x) > 4096, 64),
    "32 heads, 32,768 keys": wide(lambda step: longest(step) > 32768),
    "32 heads, a chunk of 1,024": wide(lambda step: max(q_lens(step)) >= 1024),
    "32 heads, 8,192 tokens": wide(lambda step: tokens(step.rows) > 8192),
    "128 heads, 32 rows": wide(lambda step: len(step.rows) >= 32, 128),
    "128 rows of 1,024 keys": any_step(lambda step: rows_past(step, 1024) > 128),
    "256 rows, one of 16,384 keys": any_step(lambda x: len(x.rows) > 256 and longest(x) > 16384),
    "65,536 keys": any_step(lambda step: longest(step) > 65536),
    "1,024 rows": any_step(lambda step: len(step.rows) > 1024),
    "16,384 tokens": any_step(lambda step: tokens(step.rows) > 16384),
    "32,768 tokens": any_step(lambda step: tokens(step.rows) > 32768),
    "a chunk of 4,096 beside decodes": any_step(lambda x: max(q_lens(x)) > 4096 and 1 in q_lens(x)),
    "a chunk of 2,048 after as many keys": any_step(
        lambda step: any(2048 <= row.q_len <= row.kv_len // 2 for row in step.rows)
    ),
    "a large eager prefill between replays": prefill_between_replays,
    **{f"rows times heads up to {2**n}": splits_between(2 ** (n - 1), 2**n) for n in range(3, 14)},
    "half a million keys in a step": any_step(lambda step: sum(kv_lens(step)) > 2**19),
    "8 KV heads, 16,384 tokens": of_8_kv_heads(lambda step: tokens(step.rows) > 16384),
    "8 KV heads, 32 rows, 4,096 keys": of_8_kv_heads(
        lambda x: len(x.rows) > 32 and longest(x) > 4096
    ),
    "8 KV heads, a chunk after 16,384 keys": of_8_kv_heads(
        lambda step: any(row.q_len > 16 and row.kv_len > 16384 for row in step.rows)
    ),
    "all of 8 rows share 256 keys": whole_batch_shares(8, 256),
    "16 buckets": lambda s: len({step.bucket for step in s.steps}) > 16,
    "a replay of 256 rows": any_step(lambda step: step.bucket and len(live(step)) > 256),
}

HISTORIES = {
    "4,096 steps": lambda s: len(s.steps) > 4096,
    "1,024 steps of several layers": lambda s: len(s.steps) > 1024 and len(layers(s)) > 2,
    "128 steps of 16 rows": lambda s: sum(len(live(step)) >= 16 for step in s.steps) > 128,
    "1,024 replays of one graph": lambda s: any(
        bucket and count > 1024 for bucket, count in Counter(x.bucket for x in s.steps).items()
    ),
    "256 steps with a window": lambda s: len(s.steps) > 256 and any(x.window for x in layers(s)),
    "a request of 512 steps": lambda s: max(lifetimes(s).values()) > 512,
    "a request decodes 2,048 tokens, one a step": lambda s: longest_plain_decode(s) > 2048,
    "4,096 requests come and go": lambda s: len(s.steps) > 100 and len(lifetimes(s)) > 4096,
    "a request is away for 64 steps": lambda s: longest_absence(s) > 64,
    "a page has 16 owners": lambda s: most_owners_of_a_page(s) > 16,
    "16 preemptions": lambda s: preemptions(s) > 16,
}

MODELS = {
    "64 layers with caches": lambda s: len(layers(s)) > 64,
    "100 layers": lambda s: len(s.layers) > 100,
    "96 layers, and steps with 1,024 keys": lambda s: (
        len(layers(s)) > 96 and sum(longest(step) > 1024 for step in s.steps) > 1
    ),
    "a period of unlike layers": lambda s: len(layers(s)) > 32 and changes_of_kind(s) > 8,
    "32 layers in a graph": lambda s: len(layers(s)) > 32 and any_step(lambda x: x.bucket)(s),
    "32 layers, 32 rows": lambda s: len(layers(s)) > 32 and any_step(lambda x: len(x.rows) > 32)(s),
}

COINCIDENCES = {
    "ragged tokens that add up as the first row's would": any_step(
        lambda x: is_ragged(x) and tokens(x.rows) == len(x.rows) * x.rows[0].q_len > 8
    ),
    "as many tokens as rows, one of them empty": any_step(
        lambda step: is_ragged(step) and tokens(step.rows) == len(step.rows)
    ),
    "as many tokens as the last step, in other rows": equal_totals(q_lens),
    "as many keys as the last step, in other rows": equal_totals(kv_lens),
    "eight rows of equal length": any_step(lambda x: len(x.rows) >= 8 > 1 == len(set(kv_lens(x)))),
    "as many rows as heads": lambda s: any_step(lambda x: len(x.rows) == heads(s) > 3)(s),
}

ON_ANY_DEVICE = SIZES | HISTORIES | MODELS
OF_AN_8B_MODEL = {
    "32 rows of 1,024 keys": as_wide_as_8b(lambda step: rows_past(step, 1024) >= 32),
    "a chunk of 2,048": as_wide_as_8b(lambda step: max(q_lens(step)) >= 2048),
    "8,192 tokens": as_wide_as_8b(lambda step: tokens(step.rows) > 8192),
}
