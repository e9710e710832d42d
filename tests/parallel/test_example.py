"""The torchrun example, inside ranks that have their process group already."""

import contextlib
import io
import re
import runpy

import peft
import torch
import torch.distributed as dist
import transformers

from tests.machine import ROOT
from tests.models import zoo
from tests.parallel.harness import gathers
from tests.parallel.ranks import on_ranks

pytestmark = zoo.only(">=5", "stacked experts")


@on_ranks(2)
def test_the_example_learns_resumes_at_another_degree_and_exports(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/expert_parallel.py"))

    def losses(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            example["train"](example["parse"](["--length", "32", *map(str, arguments)]), torch.device("cpu"))
        assert dist.get_rank() or "model.layers.*.mlp.experts" in printed.getvalue()
        return torch.tensor([float(loss) for loss in re.findall(r"loss ([\d.]+)", printed.getvalue())])

    with gathers() as events:
        straight = losses("--steps", 4)
    assert events[:5] == ["0", "0.experts", "1", "1.experts", "sync"]
    first = losses("--steps", 2, "--checkpoint", tmp_path / "run")
    rest = losses("--steps", 2, "--checkpoint", tmp_path / "run", "--ep", 1, "--export", tmp_path / "model")
    if dist.get_rank() == 0:
        assert len(straight) == 4 and straight[-1] < straight[0]
        torch.testing.assert_close(torch.cat([first, rest]), straight, rtol=1e-4, atol=0)
        _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
        assert not any(report.values()), report


@on_ranks(2)
def test_the_example_tunes_an_adapter_from_the_meta_device(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/expert_parallel.py"))
    arguments = ["--length", "32", "--steps", "1", "--lora", "3", "--export", str(tmp_path)]
    with contextlib.redirect_stdout(io.StringIO()):
        example["train"](example["parse"](arguments), torch.device("cpu"))
    if dist.get_rank() == 0:
        base = transformers.AutoModelForCausalLM.from_config(example["small_config"](32))
        tuned = peft.PeftModel.from_pretrained(base, tmp_path)
        factors = [weight for name, weight in tuned.named_parameters() if "experts" in name and "lora_B" in name]
        assert len(factors) == 4 and all(weight.any() and weight.isfinite().all() for weight in factors)
