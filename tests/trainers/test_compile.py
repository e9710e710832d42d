"""torch.compile reaches the kernels, in one graph, and follows apply() and revert()."""

import pytest
import torch

import moepatch
from moepatch.ops.dispatch import COMPILER_CAN_TRACE
from tests.machine import DEVICE, GPU
from tests.tiny import GROUPS, groups_run_on, patches, tiny_model
from tests.trainers import harness
from tests.trainers.harness import assert_fused, assert_same

COMPILER = "inductor" if GPU else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Layers(torch.nn.Module):
    """A dense and a sparse decoder layer."""

    def __init__(self, **settings):
        super().__init__()
        model = tiny_model(**settings).model
        self.layers, self.rotary = model.layers, model.rotary_emb

    def forward(self, x):
        tables = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, attention_mask=None, position_embeddings=tables)
            x = x[0] if isinstance(x, tuple) else x
        return x


def step(function, module, x):
    out = function(x)
    leaves = {"x": x, **dict(module.named_parameters())}
    grads = torch.autograd.grad(out.square().sum(), list(leaves.values()), materialize_grads=True)
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def batch(tokens):
    return torch.randn(1, tokens, 64, device=DEVICE, requires_grad=True)


def test_one_graph_for_every_length():
    layers, batches = Layers(), [batch(tokens) for tokens in (17, 64, 129)]
    stock = [step(layers, layers, x) for x in batches]
    moepatch.apply(backend="triton", strict=True)
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=COMPILER)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x, expected in zip(batches, stock, strict=True):
            assert_same(step(compiled, layers, x), expected)
    per_step = {"experts": 1, "router": 1, "rms_norm": 8, "rope": 2, "mlp": 1}
    assert {group: patch["calls"] for group, patch in patches().items() if patch["calls"]} == {
        g: {"triton": 3 * n} for g, n in per_step.items()
    }
    with torch.no_grad():
        assert_same({"out": compiled(batches[0])}, {"out": stock[0]["out"]})
    assert patches()["experts"]["calls"] == {"triton": 4}
    assert_fused(GROUPS - {"loss", "layer"})


@pytest.mark.slow
def test_a_whole_model_with_its_loss():
    model = harness.tiny_model(num_hidden_layers=1, mlp_only_layers=[])
    batches = [harness.tokens(length, (2, length)) for length in (5, 9)]
    stock = [harness.step(model, ids, use_cache=False) for ids in batches]
    moepatch.apply(backend="triton", strict=True)
    model.compile(fullgraph=True, dynamic=True, backend=COMPILER)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same([harness.step(model, ids, use_cache=False) for ids in batches], stock)
    assert_fused(GROUPS - {"mlp", "loss", "layer"}, loss="torch.compile")
    assert harness.calls()["experts"] == 2


def test_a_checkpointed_block_compiles():
    block, x = Layers().layers[1].mlp, batch(17)

    def checkpointed(x):
        out = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return out[0] if isinstance(out, tuple) else out

    stock = step(checkpointed, block, x)
    moepatch.apply(backend="triton", strict=True)
    assert_same(step(torch.compile(checkpointed, fullgraph=True, dynamic=True, backend=COMPILER), block, x), stock)
    assert_fused({"experts", "router"})


def test_the_reference_backend_compiles_and_counts():
    layers, x = Layers(), batch(17)
    stock = step(layers, layers, x)
    moepatch.apply(backend="reference", strict=True)
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_same(step(compiled, layers, x), stock)
    assert groups_run_on("reference") == GROUPS - {"loss", "layer"}
    assert patches()["experts"]["calls"] == {"reference": 2}


def test_compiled_code_follows_apply_and_revert():
    layers, x = Layers(), batch(17)
    del layers.layers[1]  # stock's eager experts do not compile
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    stock = compiled(x)
    moepatch.apply(backend="triton", strict=True)
    assert_same({"out": compiled(x)}, {"out": stock})
    assert groups_run_on("triton") == {"rms_norm", "rope", "mlp"}
    moepatch.revert()
    assert torch.equal(compiled(x), stock)
    moepatch.apply(backend="triton", disable="mlp")
    assert groups_run_on("triton") == set()
    compiled(x)
    assert groups_run_on("triton") == {"rms_norm", "rope"}


def watched_mlp():
    mlp = Layers().layers[0].mlp
    mlp.act_fn.register_forward_hook(lambda module, args, output: 2 * output)
    return mlp


def test_a_fallback_compiles_and_warns():
    mlp, x = watched_mlp(), batch(17)
    stock = mlp(x)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="has a hook"):
        assert_same({"out": torch.compile(mlp, fullgraph=True, backend="aot_eager")(x)}, {"out": stock})
    assert patches()["mlp"]["fallbacks"]


def test_compiled_code_follows_strict():
    compiled, x = torch.compile(watched_mlp(), backend="aot_eager"), batch(17)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="has a hook"):
        compiled(x)
    moepatch.apply(strict=True)
    with pytest.raises(Exception, match=r"FallbackError.*has a hook"):
        compiled(x)


@pytest.mark.elsewhere(COMPILER_CAN_TRACE, reason=".ci/torch runs it on the oldest torch")
def test_a_torch_that_is_too_old_runs_the_original_code():
    layers, x = Layers(), batch(5)
    stock = step(layers, layers, x)
    moepatch.apply(backend="triton")
    with pytest.warns(moepatch.MoepatchWarning, match="before torch 2.11"):
        assert_same(step(torch.compile(layers, backend=COMPILER), layers, x), stock)
