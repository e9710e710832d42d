"""Two and four NCCL ranks on one card, in bf16, against one unpatched process. This shows results and hangs, not speed.

Without a GPU, `REHEARSE_ON_GLOO=float32` runs the same bodies on CPU ranks and the interpreter, and `bfloat16` on the
reference ops. All cases give the kernels the same few shapes, because compiling is most of the time.
"""

import functools
from collections import Counter

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moepatch
from moepatch.parallel import set_fsdp_prefetch
from tests.machine import DEVICE, GPU
from tests.models import zoo
from tests.parallel.harness import assert_ran, gradients, layers_of, mesh_of, split
from tests.parallel.ranks import REHEARSAL, on_one_card
from tests.parallel.test_adapters import per_expert

pytestmark = zoo.only(">=5", "stacked experts")
DTYPE = getattr(torch, REHEARSAL or "bfloat16")
BACKEND = "reference" if torch.bfloat16 == DTYPE and not GPU else "triton"
HIDDEN, WIDTH, HEAD, LENGTH = (512, 256, 128, 384) if GPU else (64, 32, 16, 24)
VOCABULARY, CHOICES = 256, 2
POLICY = MixedPrecisionPolicy(DTYPE, torch.float32)


def experts_for(tokens, experts):
    """[..., 2], the likelier first. The first four tokens keep to the first two experts."""
    tokens = torch.where(tokens < 4, 0, tokens)
    first = tokens % experts
    return torch.stack([first, (first + 1 + tokens // experts % (experts - 1)) % experts], -1)


def build(dtype, experts=4, width=WIDTH, family="qwen3_moe", lora=False, act="silu"):
    """A token's embedding names its experts, by a margin that no rounding can cross. All values are exact in bf16."""
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": width, "head_dim": HEAD, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": experts, "num_hidden_layers": 2}
    sizes |= {"shared_expert_intermediate_size": width} if family == "qwen2_moe" else {}
    sizes |= {"hidden_act": act}
    config = transformers.AutoConfig.for_model(family, **sizes, num_experts_per_tok=CHOICES, use_cache=False)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        table = model.model.embed_tokens.weight.normal_()
        table[:, :experts] = 0
        table.scatter_(
            1, experts_for(torch.arange(VOCABULARY), experts), torch.tensor([[4.0, 3.5]]).expand(len(table), 2)
        )
        for layer in model.model.layers:
            layer.mlp.gate.weight.copy_(torch.eye(experts, HIDDEN) / 2)
            layer.self_attn.o_proj.weight[:experts] = 0
    model.config._experts_implementation_internal = "grouped_mm"  # the default, which moepatch replaces
    if lora:
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        adapter = peft.LoraConfig(r=16, init_lora_weights=False, target_modules=[], target_parameters=targets)
        model = peft.get_peft_model(model, adapter)
    return model.bfloat16().to(DEVICE, dtype).train()


def batch(rank, step, kind):
    """With "idle", all tokens go to the first rank's experts, and the last rank has only two."""
    length = {"uneven": LENGTH - 5 * rank, "even": LENGTH, "idle": 2 if rank + 1 == dist.get_world_size() else LENGTH}
    generator = torch.Generator().manual_seed(10 * step + rank)
    ids = torch.randint(4 if kind == "idle" else VOCABULARY, (2, length[kind]), generator=generator).to(DEVICE)
    return {"input_ids": ids, "labels": ids}


def backward(model, kind, ranks):
    """Two micro-batches, so that buffers are used again while the first one's collectives may be under way."""
    for step in range(2):
        for rank in ranks:
            (model(**batch(rank, step, kind)).loss / (2 * len(ranks))).backward()


@functools.cache
def one_process(dtype, kind, **shape):
    model, chosen = build(dtype, **shape), []
    model.config._experts_implementation_internal = "eager"
    for layer in layers_of(model):
        layer.mlp.gate.register_forward_hook(lambda gate, args, out: chosen.append(out[2].sort().values))
    ranks = range(dist.get_world_size())
    backward(model, kind, ranks)
    tokens = [batch(rank, step, kind)["input_ids"].flatten() for step in range(2) for rank in ranks for _ in range(2)]
    assert torch.equal(torch.cat(chosen), experts_for(torch.cat(tokens), model.config.num_experts).sort().values)
    return gradients(model)


def judge(kind, **shape):
    """Call it before `apply()`. Every gradient, expert by expert, may be twice as far from fp32 as stock's in bf16."""

    def by_expert(grads):
        entries = per_expert(grads, shape.get("experts", 4))
        stacks = {name: entries.pop(name) for name in list(entries) if name.endswith(("gate_up_proj", "down_proj"))}
        return entries | {f"{name}[{e}]": part for name, stack in stacks.items() for e, part in enumerate(stack)}

    truth, stock = (by_expert(one_process(dtype, kind, **shape)) for dtype in (torch.float32, DTYPE))

    def assert_close(grads):
        ours, wrong = by_expert(grads), []
        assert ours.keys() == truth.keys(), ours.keys() ^ truth.keys()
        for name, exact in truth.items():
            error, stocks, size = ((one - exact).norm().item() for one in (ours[name], stock[name], 0))
            if not error <= max(2 * stocks, 1e-4 * size):
                wrong.append(f"{name}: off by {error:.3g} of {size:.3g}, and stock by {stocks:.3g}")
        assert not wrong, "\n".join(wrong)

    return assert_close


def assert_fused(*groups, may_step_down=False):
    """Beside those that every case runs. Around expert-parallel experts, a layer is not replayed whole."""
    calls, reasons = Counter(), []
    for patch in moepatch.status().to_dict()["patches"]:
        calls.update({(patch["group"], backend): count for backend, count in patch["calls"].items()})
        reasons += [reason for reason in patch["fallbacks"] if not (may_step_down and patch["group"] == "layer")]
    expected = {(group, BACKEND) for group in ("router", "rms_norm", "rope", "layer", "loss", *groups)}
    assert expected <= calls.keys() and {backend for _, backend in calls} == {BACKEND}, calls
    assert not reasons, reasons


def apply():
    moepatch.apply(backend=BACKEND, enable="layer,loss", strict=True)


def checkpointed(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@on_one_card
@pytest.mark.parametrize(
    ("ranks", "trainer", "kind", "reentrant"),
    [(2, "ddp", "idle", None), (4, "ddp", "uneven", False), (2, "fsdp2", "uneven", True), (4, "fsdp2", "idle", False)],
)
def test_data_parallel(ranks, trainer, kind, reentrant):
    """Under checkpointing, the `layer` group replays its recordings."""
    assert_close = judge(kind)
    wrapped = model = checkpointed(build(DTYPE if trainer == "ddp" else torch.float32), reentrant)
    if trainer == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        for module in [*layers_of(model), model.lm_head, model]:
            fully_shard(module, mesh=mesh_of(all=ranks), mp_policy=POLICY)
    apply()
    backward(wrapped, kind, [dist.get_rank()])
    assert_close(gradients(model))
    assert_fused("experts")


WITH_FSDP = {"fsdp": "all", "mp_policy": POLICY}


@on_one_card
@pytest.mark.parametrize(
    ("ranks", "shape", "layout", "kind", "reentrant"),
    [
        pytest.param(2, {"experts": 8}, {}, "uneven", None, id="ep2"),
        pytest.param(2, {"experts": 16}, {"stages": 2}, "idle", True, id="ep2-stages-idle"),
        pytest.param(2, {"experts": 16, "family": "qwen2_moe"}, {"stages": 2}, "uneven", False, id="ep2-stages-shared"),
        pytest.param(2, {"experts": 8, "lora": True}, WITH_FSDP, "uneven", False, id="ep2-lora"),
        pytest.param(4, {"experts": 16}, WITH_FSDP, "uneven", False, id="ep4"),
        pytest.param(4, {"experts": 16}, {}, "idle", None, id="ep4-idle"),
        pytest.param(4, {"experts": 16, "act": "mish"}, {}, "uneven", False, id="ep4-own-gate"),
        pytest.param(4, {"experts": 16, "act": "mish"}, {}, "idle", None, id="ep4-own-gate-idle"),
        pytest.param(4, {"experts": 8}, {"ep": 2, **WITH_FSDP}, "uneven", True, id="ep2-fsdp2"),
        pytest.param(4, {"experts": 2, "width": 2 * WIDTH}, WITH_FSDP, "uneven", False, id="width2"),
    ],
)
def test_expert_parallel(ranks, shape, layout, kind, reentrant):
    assert_close = judge(kind, **shape)
    model = checkpointed(split(build(torch.float32 if "fsdp" in layout else DTYPE, **shape), **layout), reentrant)
    if "fsdp" in layout:
        set_fsdp_prefetch(model)
    apply()
    backward(model, kind, [dist.get_rank()])
    assert_close(gradients(model))
    assert_ran(model, BACKEND)
    assert_fused(may_step_down=True)
    assert not torch._C._distributed_c10d._get_work_registry_size(), "a collective was never waited for"


@on_one_card
@pytest.mark.parametrize("ranks", [2])
def test_trainer_on_fsdp2(ranks, tmp_path):
    """All rows are equally long, so it does not matter which rank gets which."""
    assert_close, model, seen = judge("even"), build(torch.float32), []
    ids = torch.cat([batch(rank, step, "even")["input_ids"] for step in range(2) for rank in range(ranks)]).cpu()

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            seen.append(gradients(model))

    try:
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_grad_norm=1e9,
            bf16=torch.bfloat16 == DTYPE, use_cpu=not GPU, gradient_checkpointing=True,
            fsdp=True, fsdp_config={"version": 2}, save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        if not GPU:  # accelerate would run plain DDP
            accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        apply()
        rows = [{"input_ids": row, "labels": row} for row in ids]
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Watch()]).train()
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert all(isinstance(layer, FSDPModule) for layer in layers_of(model))
    assert_close(*seen)
    assert_fused("experts")
