"""vLLM's KV cache groups for a scenario, and their memory as vLLM lays it out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefuzz import Layer, Model, Unsupported
from pagefuzz.backends._blocks import BlockIds
from pagefuzz.backends.vllm import private
from pagefuzz.backends.vllm.model import COPIES, HEAD_DIM, LATENT_RANK, name_of
from pagefuzz.backends.vllm.recurrent import Cache


class Group(NamedTuple):
    """Layers with one block table. `vllm` is their `KVCacheGroup`."""

    vllm: Any
    layers: list[Layer]
    ids: BlockIds

    def blocks(self, pages: tuple[tuple[int, ...], ...], kv_len: int) -> list[int]:
        """vLLM may give a window's layers smaller blocks than were asked for."""
        blocks, parts = self.ids.of_pages(pages[self.layers[0].pool]), self.parts()
        needed = -(-kv_len // self.vllm.block_size)
        return [block * parts + part for block in blocks for part in range(parts)][:needed]

    def parts(self) -> int:
        return self.ids.size // int(self.vllm.block_size)

    def block_count(self) -> int:
        return self.ids.count * self.parts()


class LatentCache(Cache):
    """Holds each token as `UpProjection` reads it."""

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        whole = torch.cat([*[k[..., :HEAD_DIM]] * COPIES, k[..., HEAD_DIM:]], -1)
        super().load(pages, slots, whole[..., :LATENT_RANK], whole[..., LATENT_RANK:])

    def read(self) -> tuple[Tensor, Tensor]:
        latent, rope = super().read()
        bits = latent.view(torch.uint8).unflatten(-1, (COPIES, -1))
        # Where the copies disagree, this differs from them all, so the damage shows.
        agree = (bits == bits[..., :1, :]).all(-2)
        v = torch.where(agree, bits[..., 0, :], ~bits[..., 0, :]).view(latent.dtype)
        return torch.cat([v, rope], -1), v


def cache_groups(backend: Any, model: Model, owners: list[Layer], config: Any) -> list[Group]:
    """A group has one causal flag, and its builders may plan for one scale and one soft cap."""
    spacing = 1 + model.knobs["recurrent_state"]
    ids = [BlockIds(pool, model.device, spacing) for pool in model.pools]
    alike: dict[object, list[Layer]] = {}
    for each in owners:
        options = (each.window, each.scale, each.softcap, bool(each.sinks), each.cache_dtype)
        alike.setdefault((each.pool, each.causal, options), []).append(each)
    groups = []
    for layers in alike.values():
        config.cache_config.block_size = ids[layers[0].pool].size
        configs = {name_of(each.id): layer_config(backend, each, config) for each in layers}
        groups.append(Group(private.KVCacheGroup.from_layers(configs), layers, ids[layers[0].pool]))
    config.cache_config.num_gpu_blocks = max(each.block_count() for each in groups)
    config.cache_config.kv_cache_layout = layout_of(backend, model, groups).name
    return groups


def layer_config(backend: Any, layer: Layer, config: Any) -> Any:
    name = name_of(layer.id)
    module = config.compilation_config.static_forward_context[name]
    found = private.customize_layer_config(backend, module.get_kv_cache_config(config), name)
    if found.spec.state_content_bytes or found.spec.num_head_slots:
        raise Unsupported("its cache has a packed format of its own")
    return found


def layout_of(backend: Any, model: Model, groups: list[Group]) -> Any:
    """vLLM has one for all layers. With blocks outermost, it cannot split them for a kernel."""
    sizes = [each.vllm.block_size for each in groups]
    is_whole = all(private.select_common_block_size(size, [backend]) == size for size in sizes)
    outer = "BL" if model.knobs["blocks_outermost"] and is_whole else "LB"
    wanted = outer + {"NHD": "NHC", "HND": "HNC"}[model.pools[0].layout]
    layouts = private.get_supported_kv_cache_layouts([backend])
    return next((each for each in layouts if each.name == wanted), layouts[0])


def allocate(
    group: Group, kernel_block: int, config: Any, caches: Mapping[int, Cache]
) -> dict[str, Tensor]:
    """By layer name. Layers of one shape share an allocation."""
    layout, blocks = config.cache_config.get_resolved_kv_cache_layout(), group.block_count()
    specs, views = group.vllm.kv_cache_specs, dict[str, Tensor]()
    owners = {name_of(layer.id): layer for layer in group.layers}
    for spec in dict.fromkeys(specs[name] for name in owners):
        names = [name for name in owners if specs[name] == spec]
        strides = private.compute_layout_strides(spec, blocks, len(names), layout)
        size = len(names) * blocks * spec.page_size_bytes
        plan = private.KVCacheConfig(
            blocks, [private.KVCacheTensor(size, names, *strides[:2])], [group.vllm]
        )
        views |= private.allocate_kv_cache(plan, group.ids.ids.device, layout, [kernel_block])
    for name, layer in owners.items():
        view, cache = views[name], caches[layer.id]
        if group.ids.spacing > 1:
            cache.share(view, group.ids.count, group.parts())
        view = view.view(getattr(torch, layer.cache_dtype)) if layer.cache_dtype else view
        halves = view.transpose(1, 2).split(LATENT_RANK if layer.latent else layer.head_dim, -1)
        cache.bind(group.ids, *halves)
    return views
