"""Run a job of `tests.verl.jobs` with moepatch and without it."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from tests.forks import TIMEOUT, Forks
from tests.machine import LOOPBACK_ONLY, environment

HOOK = "moepatch.verl"
_READ_BY_IMPORTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_AUTO_CONNECT": 0,  # Ray starts only where `run_with_ray` has made it safe
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    "RAY_DEDUP_LOGS": 0,
    "RAY_worker_niceness": 0,  # at Ray's default, other tests would leave the workers next to no time
    "TQ_NUM_THREADS": 1,  # TransferQueue warns at every call if it has more threads than cores
    "VERL_USE_EXTERNAL_MODULES": "tests.verl.on_cpu",
    "VERL_ENGINE_DEVICE": "cuda",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": 1,
    "TRITON_INTERPRET": 1,
    "LIGER_FUSED_MOE_AUTOTUNE": 0,
}
# No model and nothing of moepatch: a job imports those after verl, as a user's does.
_VERL = Forks("verl.workers.engine_workers", **_READ_BY_IMPORTS)


class Rank(NamedTuple):
    result: object
    steps: list[dict]
    """The gradients that each optimizer step saw, and moepatch's status then."""
    log: str


def write_models(folder):
    """Tiny Qwen3-MoEs and a Qwen3-VL-MoE, with a tokenizer; and chats to train on."""
    import pandas
    import tokenizers
    import transformers

    from tests.models.zoo import SPECIMENS
    from tests.tiny import tiny_model

    # verl's agent loop requires Qwen's two tokens for the end of a turn.
    words = ["[pad]", "<|im_end|>", "user", "assistant", *(f"w{i}" for i in range(27)), "\n"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[pad]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[pad]", eos_token="<|im_end|>")
    tokenizer.add_tokens("\n")
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn['role'] }} {{ turn['content'] }} <|im_end|> {% endfor %}"
        "{{ 'assistant ' if add_generation_prompt }}"
    )
    tied = {"tie_word_embeddings": True}
    sparse = {**tied, "mlp_only_layers": []}
    top_1 = {**sparse, "num_experts_per_tok": 1}
    for name, settings in {"moe": {}, "tied": tied, "sparse": sparse, "top_1": top_1}.items():
        model = tiny_model(vocab_size=32, num_experts=4, initializer_range=0.1, **settings)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    SPECIMENS["qwen3_vl_moe"].build().save_pretrained(folder / "visual")
    tokenizer.save_pretrained(folder / "visual")
    turns = [{"user": f"w{i} w{2 * i}", "assistant": f"w{3 * i} " * (i + 1)} for i in range(4)]
    chats = [[{"role": role, "content": text} for role, text in turn.items()] for turn in turns]
    pandas.DataFrame({"messages": chats}).to_parquet(folder / "chats.parquet")


def stock_and_patched(job, models, ranks=1):
    """A list of `Rank`s for each of the two runs."""
    return [run(job, models, ranks), run(job, models, ranks, HOOK)]


def run(job, models, ranks, *library):
    with tempfile.TemporaryDirectory() as folder:
        finished = on_ranks(("-m", "tests.verl.jobs", job, *library), folder, models, ranks)
        assert not any(rank.returncode for rank in finished), "\n".join(rank.stderr[-6000:] for rank in finished)
        return [_collect(Path(folder), number, rank) for number, rank in enumerate(finished)]


def on_ranks(arguments, folder, models, ranks, **variables):
    return _VERL.together([(arguments, folder, _variables(folder, models, r, ranks) | variables) for r in range(ranks)])


def run_with_ray(job, models, ranks, *library, **variables):
    """From a fresh process in a network namespace of its own. The `Rank`s share the driver's result and log."""
    with tempfile.TemporaryDirectory() as folder:  # short: Ray's sockets
        # Ray asks cloud metadata addresses where it runs, unless it finds this file at home.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = environment(**_READ_BY_IMPORTS | _variables(folder, models, 0, ranks) | variables)
        command = [*LOOPBACK_ONLY, sys.executable, "-m", "tests.verl.jobs", job, *library]
        finished = subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)
        assert finished.returncode == 0, finished.stderr[-6000:]
        driver = _collect(Path(folder), 0, finished)
        return [driver._replace(steps=_steps(Path(folder), rank)) for rank in range(ranks)]


def _variables(folder, models, rank, ranks):
    return {
        "HOME": folder,
        "JOB_FOLDER": folder,
        "JOB_MODELS": models,
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
        "DIST_INIT_METHOD": f"file://{folder}/rendezvous",
        "MOEPATCH_BACKEND": "triton",
    }


def _steps(folder: Path, rank: int) -> list[dict]:
    return [torch.load(path) for path in sorted(folder.glob(f"step-{rank}-*.pt"))]


def _collect(folder, rank, finished):
    return Rank(torch.load(folder / f"result-{rank}.pt"), _steps(folder, rank), finished.stdout + finished.stderr)
