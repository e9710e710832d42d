"""Every router in the installed transformers, built alone: fused against unpatched, and under the parity tape."""

import contextlib
import copy
import importlib
import inspect
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import moepatch
from moepatch import ops
from moepatch.hf import known
from moepatch.hf.forwards import routers
from moepatch.hf.replace import replace as put_in_place
from moepatch.measure.parity import FP32_LIMIT, STOCK_FACTOR
from moepatch.measure.tape import RoutingTape
from moepatch.patching.fingerprint import definitions, fingerprint
from moepatch.patching.gates import Refusal
from moepatch.patching.site import site_of
from tests.kernels.harness import assert_same_bits, randn, relative_error
from tests.machine import DEVICE, GPU, HALF
from tests.models.zoo import only

TOKENS, HIDDEN, EXPERTS, CHOICES = 48, 16, 15, 3
SETTINGS = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "top_k_experts", "top_k", "moe_k"), CHOICES),
    **dict.fromkeys(
        ("routed_scaling_factor", "moe_routed_scaling_factor", "router_scaling_factor", "route_scale"), 2.5
    ),
    **dict.fromkeys(("n_group", "num_group"), 3),
    "hidden_size": HIDDEN,
    "topk_group": 2,
    "norm_topk_prob": True,
    "topk_method": "group_limited_greedy",
    "scoring_func": "sqrtsoftplus",
    "expert_selection_fn": "sigmoid",
    "moe_router_logit_softcapping": 2.0,
    "moe_norm_min": 0.5,
    "output_multiplier": 0.7,
    "use_expert_bias": True,
    "zero_expert_num": 0,
    "rms_norm_eps": 1e-6,
    "aux_loss_alpha": 0.0,
    "seq_aux": False,
    "router_jitter_noise": 0.2,
    "input_jitter_noise": 0.1,
}
OTHER_SETTINGS = {
    "norm_topk_prob": False,
    "topk_method": "greedy",
    "scoring_func": "sigmoid",
    "expert_selection_fn": "softmax",
    "moe_router_logit_softcapping": 0.0,
    "use_expert_bias": False,
    "topk_group": 3,
}
_CLASS = re.compile(r"^class (\w+)\(.*?(?=^[^\s)]|\Z)", re.MULTILINE | re.DOTALL)
_DIGESTS = {digest for digests in routers.KNOWN.values() for digest in digests.split()}


def known_routers():
    """By fingerprint, each (module, class, method) that has it. Only the classes that call `topk` are parsed."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        for match in _CLASS.finditer(source) if "topk(" in source and "xperts" in source else ():
            if "topk(" in match[0]:
                defined = definitions(match[0])
                for name in defined:
                    if (digest := fingerprint(defined, name).digest) in _DIGESTS:
                        module = f"transformers.models.{path.parent.name}.{path.stem}"
                        found.setdefault(digest, []).append((module, *name.split(".")))
    return found


FOUND = known_routers()


class Case:
    """One router with random weights, and arguments for it."""

    def __init__(self, module, name, method, dtype=torch.float32, **settings):
        kind, config = getattr(importlib.import_module(module), name), SimpleNamespace(**{**SETTINGS, **settings})
        if method == "forward":
            self.router = kind(config)
        else:  # a block, whose method reads only settings and a bias
            self.router = kind.__new__(kind)
            nn.Module.__init__(self.router)
            vars(self.router).update(vars(config), config=config)
            self.router.gate = nn.Module()
            self.router.gate.register_buffer("e_score_correction_bias", torch.zeros(EXPERTS))
            self.router.register_buffer("expert_bias", torch.zeros(EXPERTS))
        with torch.no_grad():
            for key, tensor in self.router.state_dict().items():
                noise = torch.randn(tensor.shape)
                tensor.copy_(self._bias() if key.endswith("bias") else noise / 4 if tensor.ndim > 1 else 1 + noise / 5)
        self.router.to(
            DEVICE, torch.float32 if name.startswith("Inkling2") else dtype
        )  # it only runs with fp32 weights
        self.method, self.arguments = method, []
        needs_batch = re.search(r"\w+, \w+, \w+ = \w+\.shape", inspect.getsource(getattr(kind, method)))
        rows = (2, TOKENS // 2) if needs_batch else (TOKENS,)
        names = list(inspect.signature(getattr(self.router, method)).parameters)
        for argument in names:
            if argument.endswith("bias"):
                self.arguments.append(self._bias().to(DEVICE, dtype))
            else:
                is_logits = method != "forward" and argument == names[-1]
                self.arguments.append(randn(*rows, EXPERTS if is_logits else HIDDEN, dtype=dtype))

    def _bias(self):
        """Some keys are negative, so that it matters what a masked expert's key is."""
        return 0.15 * torch.randn(EXPERTS) - 0.6

    def run(self, context, autocast=False, widen=False):
        """Its results, and all gradients for fixed upstream ones. Choices are put in the order of their ids."""
        router = copy.deepcopy(self.router).float() if widen else self.router
        leaves = [(value.float() if widen else value).detach().requires_grad_() for value in self.arguments]
        with torch.autocast(DEVICE.type, HALF, enabled=autocast), context:
            outputs = getattr(router, self.method)(*[leaf.clone() for leaf in leaves])
        ids = next((out for out in outputs if not out.is_floating_point()), None)
        if ids is not None:
            outputs = [out.gather(1, ids.argsort(1)) if out.shape == ids.shape else out for out in outputs]
        generator = torch.Generator().manual_seed(0)
        floats = [out for out in outputs if out.is_floating_point()]
        upstream = [torch.randn(out.shape, generator=generator).to(HALF).to(out) for out in floats]
        # The logits' own gradient is kept small, or it would drown the one that comes through the weights.
        upstream = [grad / 16 if grad.shape[-1] == EXPERTS else grad for grad in upstream]
        trained = [parameter for parameter in router.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(floats, [*leaves, *trained], upstream, allow_unused=True)
        return [*(out.detach() for out in outputs), *grads]


class Ties(TorchFunctionMode):
    """Notes the tokens for which a `topk` of stock's had to choose between equal keys."""

    def __init__(self):
        super().__init__()
        self.tied = torch.zeros(TOKENS, dtype=torch.bool, device=DEVICE)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk) and args[0].ndim == 2:
            self.tied |= (args[0] >= result.values.amin(1, keepdim=True)).sum(1) > result.values.shape[1]
        return result


def ids_in(results):
    return next(result for result in results if not result.is_floating_point())


def compare(case, site, *, autocast=False):
    tape, ties, before = RoutingTape(), Ties(), sum(site.calls.values())
    ours = case.run(tape.record(), autocast)
    assert (sum(site.calls.values()), site.fallbacks) == (before + 1, {})
    exact = not autocast and case.arguments[0].dtype == torch.float32
    site.enabled = False  # the original code runs
    free = case.run(ties, autocast)
    stock = case.run(tape.replay(fp32=exact), autocast)
    truth = stock if exact else case.run(tape.replay(), widen=True)
    site.enabled = True
    assert tape.wrong == 0
    assert (~ties.tied).sum() >= TOKENS // 8
    assert torch.equal(ids_in(ours)[~ties.tied], ids_in(free)[~ties.tied])
    assert [r if r is None else (r.dtype, r.shape) for r in ours] == [
        r if r is None else (r.dtype, r.shape) for r in free
    ]
    for place, (got, theirs, true) in enumerate(zip(ours, stock, truth, strict=True)):
        if got is not None and got.is_floating_point():
            limit = max(FP32_LIMIT, STOCK_FACTOR * float(relative_error(theirs, true)))
            assert relative_error(got, true) <= limit, f"result {place}"


@contextlib.contextmanager
def fused(module, name, method, backend="triton"):
    """Only this router is patched, which leaves out the search of every imported model."""
    site = site_of(f"{module}.{name}.{method}")
    site.forget()
    change = put_in_place(importlib.import_module(module), f"{name}.{method}", site)
    assert not isinstance(change, Refusal), change
    site.enabled, site.backend = True, backend
    try:
        yield site
    finally:
        site.enabled = False
        site.forget()
        assert change.undo()


@pytest.mark.parametrize("places", [pytest.param(places, id=places[0][1]) for places in FOUND.values()])
def test_a_known_router_gives_stocks_choices_dtypes_and_gradients(places):
    first, *others = places
    with fused(*first) as site:
        compare(Case(*first), site)
        compare(Case(*first, dtype=HALF), site)
        compare(Case(*first), site, autocast=True)
        # The kernels have been through these constants, so the definition stands in for them.
        site.backend = "triton" if GPU else "reference"
        compare(Case(*first, dtype=HALF), site, autocast=True)
        compare(Case(*first, **OTHER_SETTINGS), site)
        compare(Case(*first, **OTHER_SETTINGS), site, autocast=True)
    for place in others:
        with fused(*place, "reference") as site:
            compare(Case(*place), site)


def place_of(family, name):
    return f"transformers.models.{family}.modeling_{family}", name, "forward"


DEEPSEEK = place_of("deepseek_v3", "DeepseekV3TopkRouter")
needs_deepseek = only(">=5.13", "DeepSeek's router module chooses")


@needs_deepseek
def test_the_routers_that_most_models_share_are_found():
    assert {"DeepseekV3TopkRouter", "Glm4MoeTopkRouter", "MiniMaxM2TopKRouter", "Qwen3MoeTopKRouter"} <= {
        name for places in FOUND.values() for _, name, _ in places
    }


@needs_deepseek
@pytest.mark.parametrize("fault", ["the kernel ignores the groups", "the description lacks the bias"])
def test_the_tape_catches_a_wrong_choice(fault, monkeypatch):
    if fault.startswith("the kernel"):
        route = ops.route
        monkeypatch.setattr(
            ops, "route", lambda site, x, spec, *rest: route(site, x, spec._replace(groups=None), *rest)
        )
    else:
        entry = known.KNOWN["dc42cba020"]
        monkeypatch.setitem(known.KNOWN, "dc42cba020", entry._replace(forward=replace(entry.forward, bias=None)))
    case, tape = Case(*DEEPSEEK), RoutingTape()
    case.router.e_score_correction_bias += 1
    with fused(*DEEPSEEK, "reference"):
        case.run(tape.record())
    case.run(tape.replay(fp32=True))
    assert tape.wrong > 0


@only(">=5", "Phi-MoE has a router module")
def test_the_tape_holds_sparsemixers_draws():
    case, tape = Case(*place_of("phimoe", "PhimoeTopKRouter"), dtype=HALF, num_experts_per_tok=2), RoutingTape()
    recorded = case.run(tape.record())
    assert not torch.equal(ids_in(case.run(contextlib.nullcontext())), ids_in(recorded))
    assert_same_bits(case.run(tape.replay()), recorded)
    for got, true in zip(recorded, case.run(tape.replay(), widen=True), strict=True):
        assert relative_error(got, true) < 8 * torch.finfo(HALF).eps


@only(">=5.13", "the router returns its logits")
def test_a_declined_call_does_not_run_the_routers_children_twice():
    place = place_of("afmoe", "AfmoeTokenChoiceRouter")
    case, seen = Case(*place), []
    case.router.route_scale = nn.Parameter(torch.tensor(2.5, device=DEVICE))
    expected = case.run(contextlib.nullcontext())
    case.router.gate.register_forward_hook(lambda *_: seen.append(1))
    with fused(*place), pytest.warns(moepatch.MoepatchWarning, match="not a constant number"):
        results = case.run(contextlib.nullcontext())
    assert len(seen) == 1
    torch.testing.assert_close(results, expected)


@needs_deepseek
def test_a_grouped_router_compiles_whole_and_has_second_derivatives():
    case = Case(*DEEPSEEK)
    (x,), weight = case.arguments, case.router.weight

    def derivatives(router, order):
        result = router(x)[1].square().sum()
        for left in reversed(range(order)):
            grad = torch.autograd.grad(result, weight, create_graph=left > 0)[0]
            result = grad.square().sum()
        return grad

    first, second = derivatives(case.router, 1), derivatives(case.router, 2)
    with fused(*DEEPSEEK) as site:
        compiled = torch.compile(case.router, fullgraph=True, backend="aot_eager")
        assert relative_error(derivatives(compiled, 1), first) <= FP32_LIMIT
        with pytest.warns(moepatch.MoepatchWarning, match="create_graph"):
            assert relative_error(derivatives(case.router, 2), second) <= FP32_LIMIT
        assert site.calls == {"triton": 2}
