"""Run a job of `tests.verl.jobs` with moepatch and without it, side by side."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from tests.machine import environment

HOOK = "moepatch.verl"
_RAY_JOBS = ("ppo", "config_from_the_driver")
_LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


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

    words = ["[pad]", "[end]", "user", "assistant", *(f"w{i}" for i in range(28))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[pad]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[pad]", eos_token="[end]")
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn['role'] }} {{ turn['content'] }} [end] {% endfor %}"
        "{{ 'assistant ' if add_generation_prompt }}"
    )
    tied = {"tie_word_embeddings": True}
    for name, settings in {"moe": {}, "tied": tied, "sparse": {**tied, "mlp_only_layers": []}}.items():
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
    with tempfile.TemporaryDirectory() as stock, tempfile.TemporaryDirectory() as patched:  # short: Ray's sockets
        runs = {Path(stock): [], Path(patched): [HOOK]}
        started = {(f, r): _start(job, models, f, r, ranks, rest) for f, rest in runs.items() for r in range(ranks)}
        try:
            for (folder, rank), process in started.items():
                assert process.wait(600) == 0, (folder / f"log-{rank}").read_text()[-6000:]
        finally:
            for process in started.values():
                process.kill()
        return [[_collect(folder, rank) for rank in range(ranks)] for folder in runs]


def _start(job, models, folder, rank, ranks, arguments):
    # Ray asks cloud metadata addresses where it runs, unless it finds this file at home.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = environment(
        HOME=folder,
        JOB_FOLDER=folder,
        JOB_MODELS=models,
        RANK=rank,
        LOCAL_RANK=rank,
        WORLD_SIZE=ranks,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=0,
        DIST_INIT_METHOD=f"file://{folder}/rendezvous",
        GLOO_SOCKET_IFNAME="lo",
        RAY_USAGE_STATS_ENABLED=0,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,
        VERL_USE_EXTERNAL_MODULES="tests.verl.on_cpu",
        VERL_ENGINE_DEVICE="cuda",
        CUDA_VISIBLE_DEVICES="",
        HF_HUB_OFFLINE=1,
        TRITON_INTERPRET=1,
        LIGER_FUSED_MOE_AUTOTUNE=0,
        MOEPATCH_BACKEND="triton",
    )
    command = [*(_LOOPBACK_ONLY if job in _RAY_JOBS else ()), sys.executable, "-m", "tests.verl.jobs", job, *arguments]
    with open(folder / f"log-{rank}", "w") as log:
        return subprocess.Popen(command, env=variables, cwd=folder, stdout=log, stderr=log)


def _collect(folder, rank):
    steps = [torch.load(path) for path in sorted(folder.glob(f"step-{rank}-*.pt"))]
    return Rank(torch.load(folder / f"result-{rank}.pt"), steps, (folder / f"log-{rank}").read_text())
