"""A backend for runs of very many scenarios, which `tiled` itself would take hours over."""

from dataclasses import replace

from pagefuzz.backends import tiled

# Operator calls take most of the time, and each tile repeats them.
tiled.MAX_TILES = 1


class Small(tiled.Tiled):
    supports = replace(
        tiled.Tiled.supports,
        head_dims=[16],
        head_dim_pairs=[],
        latent_dims=[],
        cache_dtypes=[],
        masks=[],
        graphs=False,
        groups=[1, 2],
        max_rows=4,
        max_kv_len=48,
        max_pool_tokens=1024,
    )
