"""Adapters that declare little, and differ in what they do outside that."""

import os
import time

import pagefuzz
from pagefuzz.oracle import paged_attention

NARROW = {"dtypes": "float16", "head_dims": [16], "page_sizes": [16], "max_kv_len": 40}


@pagefuzz.supports(
    **NARROW, groups=[1, 2], max_q_len=2, softcap=False, sinks=False, compiles_on=["dtype"]
)
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, softcap=None, sinks=None):
    page_size, group = k_cache.shape[1], q.shape[1] // k_cache.shape[2]
    if q.shape[2] != 16:
        raise ValueError("head size must be 16")
    if k_cache.element_size() == 1:
        raise pagefuzz.Unsupported("no FP8")
    if group == 3:
        os.abort()
    if page_size == 32:
        time.sleep(60)
    if page_size == 8:
        page_table = page_table.flip(1)
    return paged_attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale)[0].to(q.dtype)


@pagefuzz.supports(**NARROW)
def wrong_inside(q):
    return q


def left_window(layer):
    return layer.window


class Base:
    def __init__(self, model, cache, limits):
        self.slopes = [layer.alibi for layer in model.layers]

    def plan(self, batch):
        self.batch = batch

    @property
    def masked(self):
        return bool(self.batch.masks)


class Glue(Base):
    def attend(self, layer, q, out):
        return left_window(layer)


class Unrelated:
    def attend(self, layer, q, out):
        return layer.sinks
