"""Stock code, watched and steered at the level of torch's functions, is what the routing tools are compared with."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.overrides import TorchFunctionMode

from moepatch.ops.modes import LetsKernelsRun
from tests.machine import DEVICE
from tests.models.checks import take_gradients
from tests.models.zoo import CHOICES, EXPERTS, SPECIMENS, cases, having, text_batch
from tests.trainers.harness import assert_same

__all__ = ["assert_same"]

# Granite's older blocks run unfused, but can be watched and steered.
GRANITE = pytest.param("granitemoe", marks=pytest.mark.filterwarnings("ignore:.*GraniteMoeParallelExperts"))
EVERY_FAMILY = [*cases(name for name in having("experts") if name != "granitemoe"), GRANITE]
ONE_OF_EACH_STYLE = [*cases(["qwen2_moe", "gpt_oss", "deepseek_v3", "qwen3_vl_moe"]), GRANITE]
CHECKPOINTING = ["none", "reentrant", "non_reentrant", "wrapper"]
every_family = pytest.mark.parametrize("family", EVERY_FAMILY)


class Stock(TorchFunctionMode, LetsKernelsRun):
    """Notes each router's logits and choices. `force` is [T, layers, K], with -1 where the router may choose."""

    def __init__(self, force=None, experts=EXPERTS):
        super().__init__()
        self.logits, self.free, self.ids = [], [], []
        self._force, self._experts = force, experts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is F.linear and result.shape[-1] == self._experts:
            self.logits.append(result.reshape(-1, self._experts))
        if func in (torch.topk, torch.Tensor.topk) and args[0].shape[1:] == (self._experts,):
            ids = result.indices
            self.free.append(ids)
            if self._force is not None:
                forced = self._force[:, len(self.ids)].long()
                ids = torch.where(forced < 0, ids, forced)
                result = torch.return_types.topk((args[0].gather(1, ids), ids))
            self.ids.append(ids)
        return result

    def counts(self, batch):
        real = batch["attention_mask"].flatten().bool()
        return torch.stack([ids[real].flatten().bincount(minlength=self._experts) for ids in self.ids]).cpu()

    def losses(self, batch, sigmoid=False):
        """The sums over layers of the balancing loss and of the z-loss."""
        real, balance, z = batch["attention_mask"].flatten().bool(), 0, 0
        for logits, counts in zip(self.logits, self.counts(batch).to(self.ids[0].device), strict=True):
            scores = logits[real].sigmoid() if sigmoid else logits[real].exp()
            probabilities = scores / scores.sum(1, keepdim=True)
            balance = balance + self._experts * torch.dot(counts / counts.sum(), probabilities.mean(0))
            z = z + logits[real].exp().sum(1).log().pow(2).mean()
        return balance, z


def build(family, **settings):
    specimen = SPECIMENS[family]
    model = specimen.build(**settings)
    return model, specimen.batch(model)


def two_layers(checkpointing="none", **settings):
    """A Qwen3-MoE with two MoE layers, and a padded batch."""
    model = SPECIMENS["qwen3_moe"].build(**{"mlp_only_layers": [], **settings})
    if checkpointing == "wrapper":
        for at, layer in enumerate(model.model.layers):
            model.model.layers[at] = checkpoint_wrapper(layer)
    elif checkpointing != "none":
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": checkpointing == "reentrant"})
    return model, text_batch()


def random_ids(*shape, seed=0):
    """[*shape, K], distinct in each row."""
    noise = torch.rand(*shape, EXPERTS, generator=torch.Generator().manual_seed(seed))
    return noise.argsort(-1)[..., :CHOICES].to(DEVICE)


def gradients(model, loss):
    loss.backward()
    return {name.replace("._checkpoint_wrapped_module", ""): grad for name, grad in take_gradients(model).items()}


def step(model, batch):
    loss = model(**batch).loss
    return {"loss": loss.detach(), **gradients(model, loss)}


def assert_identical(ours, theirs):
    """On a GPU, stock's own float atomics keep two runs from giving the same bits."""
    assert_same(ours, theirs)
    assert DEVICE.type != "cpu" or all(torch.equal(ours[name], theirs[name]) for name in theirs)


def traces(model):
    """All that a tool may add to a model's modules."""
    count = functools.partial(map, len)
    return [
        (*count([module._forward_hooks, module._forward_pre_hooks]), "forward" in vars(module), "moe" in vars(module))
        for module in model.modules()
    ]
