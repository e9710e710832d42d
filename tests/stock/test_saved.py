"""What a backward sees is what its forward used, wherever that is so in stock."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import moepatch
from tests.machine import DEVICE, HALF
from tests.stock.harness import assert_as_stock, block, first, model, module_step, randn
from tests.trainers.harness import STACKED, calls, gradients, step, tokens

MOE = {"experts", "router"}
ROUNDING = 8 * torch.finfo(HALF).eps
"""Between two correct computations in 16 bits. Seeing other values is an error of the order of 1."""
FAMILIES = ["qwen3_moe", "gpt_oss"]


def routed_by_position(moe):
    """So that no token changes experts over a rounding."""
    router = moe.router if hasattr(moe, "router") else moe.gate
    with torch.no_grad():
        router.weight.zero_()[:, 0] = torch.tensor([1.0, 0.5, -0.5, -1.0])
    return moe


def decisive_input():
    x = randn(1, 7, 64)
    x[..., 0] = torch.tensor([1.0, -1, 1, -1, 1, -1, 1])
    return x


def swap(parameter):
    parameter.data = torch.randn_like(parameter)


def free(parameter):
    parameter.data = parameter.new_empty(0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("change", [swap, free])
def test_weights_whose_data_is_replaced(change, family):
    def program():
        moe = block(family).requires_grad_(change is swap)
        return module_step(moe, between=lambda: [change(p) for p in moe.experts.parameters()])

    assert_as_stock(program, fused=MOE)


def test_a_head_whose_data_is_replaced():
    def program():
        built = model(num_hidden_layers=0).half()  # where the backward makes the logits again
        loss = built(input_ids=tokens(), labels=tokens()).loss
        swap(built.lm_head.weight)
        (loss * 256).backward()
        return gradients(built)

    assert_as_stock(program, fused={"loss"}, tolerance=ROUNDING, disable="all", enable="loss")


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_a_norm_whose_weight_is_replaced(family):
    """Stock saves the parameter itself, and so sees the new data, unless it scales by 1 + weight."""

    def program():
        norm = model(family).model.norm
        return module_step(norm, between=lambda: swap(norm.weight))

    assert_as_stock(program, fused={"rms_norm"})


def test_freed_memory_is_never_read():
    norm, x = model().model.norm.requires_grad_(False), randn(3, 64).requires_grad_()
    (expected,) = torch.autograd.grad(norm(x).sum(), x)
    moepatch.apply(backend="triton")
    out, kept = norm(x), norm.weight.data
    free(norm.weight)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x, retain_graph=True)[0], expected)
    kept.untyped_storage().resize_(0)
    with pytest.raises(moepatch.KernelError, match="freed"):
        out.sum().backward()


def overwrite(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter.normal_()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("trained", [True, False])
def test_an_optimizer_step_under_autocast(family, trained):
    def program():
        moe = routed_by_position(block(family)).requires_grad_(trained)
        x = decisive_input().requires_grad_()
        with torch.autocast(DEVICE.type, HALF):
            out = first(moe(x))
        overwrite(moe.experts.parameters())
        (out * randn(1, 7, 64, seed=1)).sum().backward()
        return {"x": x.grad, **gradients(moe.experts)}

    assert_as_stock(program, fused=MOE, tolerance=ROUNDING)


@pytest.mark.parametrize("dtype", [HALF, torch.float16])
def test_an_optimizer_step_on_the_head_under_autocast(dtype):
    def program():
        built = model(num_hidden_layers=0)
        with torch.autocast(DEVICE.type, dtype):
            loss = built(input_ids=tokens(), labels=tokens()).loss
        overwrite([built.lm_head.weight])
        (loss * 256).backward()
        return gradients(built)

    assert_as_stock(program, fused={"loss"}, tolerance=ROUNDING, disable="all", enable="loss")


@pytest.mark.elsewhere(not STACKED, reason="a list of experts has no such tensors")
@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_a_step_on_the_only_trained_weight_which_stock_does_not_save(name):
    def program():
        moe = block().requires_grad_(False)
        moe.gate.requires_grad_(True)
        weight = getattr(moe.experts, name).requires_grad_()
        out = moe(randn(1, 7, 64))
        overwrite([weight])
        out.square().sum().backward()
        return gradients(moe)

    assert_as_stock(program, fused=MOE)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("part", ["norm", "experts"])
def test_a_residual_added_in_place(part, checkpointed):
    def program():
        layer = model().to(HALF).model.layers[0]
        module = layer.input_layernorm if part == "norm" else routed_by_position(layer.mlp)
        if part == "experts":
            module.gate.requires_grad_(False)  # or stock's router would need the input

        def residual(x):
            h = x.clone()
            h += first(module(h))
            return h.sin()

        x = decisive_input().to(HALF).requires_grad_()
        (checkpoint(residual, x, use_reentrant=False) if checkpointed else residual(x)).float().sum().backward()
        return {"x": x.grad, **gradients(module)}

    assert_as_stock(program, fused={"rms_norm"} if part == "norm" else MOE, tolerance=ROUNDING)


@pytest.mark.elsewhere(not STACKED, reason="a list of experts is not called")
def test_scores_and_ids_that_are_overwritten_or_made_under_inference_mode():
    def program():
        experts = block().experts
        with torch.inference_mode():
            x, scores, ids = randn(7, 64), *randn(7, 4, seed=3).topk(2)
        out = experts(x, ids, scores)
        with torch.inference_mode():
            x.zero_(), scores.zero_(), ids.zero_()
        out.square().sum().backward()
        return gradients(experts)

    assert_as_stock(program, fused={"experts"})


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_features_made_under_inference_mode(dtype):
    def program():
        norm = model().to(dtype).model.norm
        with torch.inference_mode():
            x = randn(1, 7, 64).to(dtype)
        norm(x).float().square().sum().backward()
        return gradients(norm)

    assert_as_stock(program, fused={"rms_norm"}, tolerance=1e-4 if dtype == torch.float32 else ROUNDING)


def test_checkpointing_still_frees_the_copies():
    layer, storages = model().model.layers[0], []
    moepatch.apply(backend="triton", strict=True)

    def remember(tensor):
        if tensor.shape[-1:] == (64,) and tensor.numel() == 7 * 64:
            storages.append(StorageWeakRef(tensor.untyped_storage()))
        return pack(tensor)

    def run(x):
        nonlocal pack
        pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(True)
        with torch.autograd.graph.saved_tensors_hooks(remember, unpack):
            return first(layer.mlp(layer.post_attention_layernorm(x)))

    pack = None
    out = checkpoint(run, randn(1, 7, 64).requires_grad_(), use_reentrant=False)
    gc.collect()
    assert out.requires_grad and len(storages) >= 3 and all(storage.expired() for storage in storages)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_hook_may_write_to_the_router_logits(checkpointed):
    def cool(module, args, out):
        out[0].div_(4)

    def program():
        built = model()
        built.model.layers[0].mlp.gate.register_forward_hook(cool)
        if checkpointed:
            built.gradient_checkpointing_enable({"use_reentrant": False})
        return step(built)

    assert_as_stock(program, fused=MOE, disable=["rms_norm", "rope", "loss"])


def test_a_router_trained_over_experts_that_were_loaded_under_inference_mode():
    def program():
        moe = block()
        with torch.inference_mode():
            moe.experts = block().experts.requires_grad_(False)
            for module in moe.experts.modules():
                module._parameters.update({k: p.clone() for k, p in module._parameters.items() if p is not None})
        first(moe(randn(1, 7, 64))).square().sum().backward()
        return gradients(moe)

    assert_as_stock(program, fused=MOE)


@pytest.mark.parametrize("early_stop", [True, False])
def test_a_recomputation_skips_what_no_backward_reads(early_stop, monkeypatch):
    from moepatch.cuda.experts.passes import RestOfForward

    module, runs, run = block(), [], RestOfForward.run
    monkeypatch.setattr(RestOfForward, "run", lambda *args: runs.append(1) or run(*args))

    def program():
        module.zero_grad()
        x = randn(1, 7, 64).requires_grad_()
        with torch.utils.checkpoint.set_checkpoint_early_stop(early_stop):
            out = checkpoint(lambda x: x + first(module(x)), x, use_reentrant=False)
        out.square().sum().backward()
        return {"out": out.detach(), "x": x.grad, **gradients(module)}

    assert_as_stock(program, fused={"experts", "router"})
    assert (calls()["experts"], len(runs)) == (2, 1 if early_stop else 2)
