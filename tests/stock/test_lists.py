"""What only transformers 4 has: lists of experts that skip the idle ones, and scores for all experts."""

import pytest
import torch

import moepatch
from tests.machine import DEVICE
from tests.models.zoo import SPECIMENS, cases, moe_block
from tests.stock.harness import assert_as_stock, assert_same, block, first, model, module_step, randn
from tests.trainers.harness import STACKED, calls, gradients

pytestmark = pytest.mark.elsewhere(STACKED, reason="transformers 5 has neither")
MOE = {"experts", "router"}


def few_tokens(seed=0):
    return randn(1, 2, 64, seed=seed)


def test_an_optimizer_leaves_idle_experts_alone():
    def program():
        moe = block(num_experts=12)
        optimizer = torch.optim.SGD(moe.parameters(), 0.1, momentum=0.9, weight_decay=0.5)
        for seed in range(2):
            optimizer.zero_grad()
            module_step(moe, few_tokens(seed))
            optimizer.step()
        return {**gradients(moe), **{f"new {name}": p.detach() for name, p in moe.named_parameters()}}

    assert_as_stock(program, fused=MOE)


@pytest.mark.parametrize("name", cases(["qwen3_moe", "qwen2_moe", "mixtral", "olmoe", "deepseek_v3"]))
@pytest.mark.parametrize("hooked", [False, True])
def test_each_family_treats_idle_experts_as_its_release_does(name, hooked):
    """Some loops call them, with an empty input, and so give them a gradient of zeros."""

    def program():
        torch.manual_seed(0)
        moe, rows = moe_block(SPECIMENS[name].build()), []
        for expert in moe.experts if hooked else ():
            expert.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
        return {**module_step(moe, randn(1, 1, moe.gate.weight.shape[1])), "rows": rows}

    options = {"disable": "all", "enable": "experts"}
    assert_as_stock(program, fused=() if hooked else {"experts"}, warned={"experts"} if hooked else (), **options)


def test_an_idle_experts_adapter():
    from tests.trainers.lora import adapted

    def program():
        moe = adapted(model(num_experts=12)).get_submodule("base_model.model.model.layers.0.mlp")
        return module_step(moe, few_tokens())

    assert_as_stock(program, fused=MOE | {"lora"})


@pytest.mark.parametrize("when", ["before", "after the forward"])
@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_an_idle_parameter_is_not_called(kind, when):
    def program():
        moe, seen = block(num_experts=12), []

        def add_hooks():
            for name, parameter in moe.named_parameters():
                getattr(parameter, kind)(lambda _, name=name: seen.append(name))

        if when == "before":
            add_hooks()
        results = module_step(moe, few_tokens(), between=add_hooks if when != "before" else lambda: None)
        return {**results, "seen": sorted(seen)}

    assert_as_stock(program, fused=MOE)


def test_a_step_on_weights_that_stock_does_not_save():
    def program():
        moe = block().requires_grad_(False)
        trained = [expert.up_proj.weight.requires_grad_() for expert in moe.experts]
        out = first(moe(randn(1, 7, 64)))
        with torch.no_grad():
            torch._foreach_zero_(trained)
        out.square().sum().backward()
        return gradients(moe)

    assert_as_stock(program, fused=MOE)


def test_compiled_code_leaves_idle_experts_alone():
    stock = module_step(block(num_experts=12), few_tokens())
    moepatch.apply(backend="triton", strict=True)
    torch.compiler.reset()
    moe = block(num_experts=12)
    moe.compile(backend="aot_eager")
    assert_same(module_step(moe, few_tokens()), stock)
    assert set(calls()) == MOE


@pytest.mark.parametrize("trained", ["one", "all"])
def test_gradients_hold_no_memory_but_their_own(trained):
    """Also when a later micro-batch is the first to reach an expert."""

    def program():
        moe = block(num_experts=12).requires_grad_(trained == "all")
        moe.experts[int(moe.gate(few_tokens())[0, 0].argmax())].requires_grad_(True)
        for seed in range(3):
            module_step(moe, few_tokens(seed))
        grads = [p.grad for p in moe.experts.parameters() if p.grad is not None]
        held = {grad.untyped_storage().data_ptr(): grad.untyped_storage().nbytes() for grad in grads}
        return {**gradients(moe), "bytes": sum(held.values())}

    assert_as_stock(program, fused=MOE)


@pytest.mark.gpu
def test_learning_which_experts_are_idle_does_not_stall():
    moe, x = block(num_experts=12), few_tokens().requires_grad_()
    moepatch.apply(backend="triton", strict=True)
    first(moe(x)).sum().backward()
    moe.zero_grad()
    torch.cuda._sleep(2 * 10**9)
    still_busy = torch.cuda.current_stream().record_event()
    out = first(moe(x))
    assert not still_busy.query()
    out.sum().backward()
    assert 2 <= sum(expert.up_proj.weight.grad is not None for expert in moe.experts) <= 4


def dense_block(name):
    torch.manual_seed(0)
    return moe_block(SPECIMENS[name].build()).eval()


def run_dense(moe, mode):
    with mode():
        return {"out": first(moe(randn(1, 5, moe.experts.hidden_size))).detach().clone()}


DENSE = cases(["qwen3_vl_moe", "gpt_oss"] if DEVICE.type == "cuda" else ["qwen3_vl_moe"])
"""On a CPU, gpt-oss loops over the chosen experts in eval mode too."""


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", ["copy", "in place", "through data", "repeated ids"])
def test_a_hook_that_steers_towards_an_expert_that_was_not_chosen(how, mode, name):
    def steer(module, args, kwargs):
        def edit(value):
            if value.ndim != 2 or value.is_floating_point() == (how == "repeated ids"):
                return value
            if how in ("copy", "repeated ids"):
                return value + 0.5 if how == "copy" else value[:, :1].expand_as(value)
            (value.data if how == "through data" else value).add_(0.5)
            return value

        return tuple(map(edit, args)), {key: edit(value) for key, value in kwargs.items()}

    def program():
        moe = dense_block(name)
        moe.experts.register_forward_pre_hook(steer, with_kwargs=True)
        return run_dense(moe, mode)

    assert_as_stock(program, fused={"router"}, warned={"experts"}, words="the scores were edited")


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("case", ["inference mode", "stock router", "compiled"])
def test_scores_that_nobody_edits_stay_fused(case, name):
    def program():
        moe = dense_block(name)
        if case == "compiled" and moepatch.status().to_dict()["environment"]["applied"]:
            torch.compiler.reset()
            moe.compile(fullgraph=True, backend="aot_eager")
        return run_dense(moe, torch.inference_mode if case == "inference mode" else torch.no_grad)

    off = ["router"] if case == "stock router" else []
    assert_as_stock(program, fused=MOE - set(off), disable=off)
