"""transformers' own flash attention, with a CPU function in place of the kernel."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import modeling_flash_attention_utils


@contextlib.contextmanager
def flash_attention(model):
    """Gives the bounds of each call, the longest length, and whether that came as a number and not from the device."""
    calls = []

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal):
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
        assert max_seqlen_q == max_seqlen_k
        calls.append((cu_seqlens_q.tolist(), int(max_seqlen_q), isinstance(max_seqlen_q, int)))
        rows = zip(*(part.transpose(0, 1).split(cu_seqlens_q.diff().tolist(), 1) for part in (q, k, v)), strict=True)
        settings = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return torch.cat([F.scaled_dot_product_attention(*row, **settings).transpose(0, 1) for row in rows])

    model.config._attn_implementation = "flash_attention_2"
    with (
        mock.patch.dict(vars(modeling_flash_attention_utils), _loaded_implementation=None),
        mock.patch.object(modeling_flash_attention_utils, "_lazy_imports", return_value=(None, varlen, *[None] * 3)),
    ):
        yield calls
