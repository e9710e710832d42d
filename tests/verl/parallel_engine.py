"""verl's FSDP2 engine inside the ranks of `tests.parallel.ranks`. Importing this imports verl, on a CPU platform."""

import importlib
import os

import torch
import torch.distributed as dist
import transformers
from torch.optim import optimizer as optimizers

os.environ.update(VERL_ENGINE_DEVICE="cuda", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
_start = dist.init_process_group
importlib.import_module("tests.verl.on_cpu")
# The ranks have their group already, and these tests read the gradients themselves.
dist.init_process_group = _start
optimizers._global_optimizer_pre_hooks.clear()
for _name in ("verl.workers.engine_workers", "verl.model_merger.fsdp_model_merger", "tests.parallel.harness"):
    importlib.import_module(_name)


def worker(path, degree, optimizer="SGD", model=None, model_type="language_model", hook=True, **engine):
    """With `hook=False`, stock verl. The hook stays as it is set here until the next worker is made."""
    from verl.trainer.config import CheckpointConfig
    from verl.workers import config
    from verl.workers.engine_workers import TrainingWorker
    from verl.workers.utils.losses import sft_loss

    import moepatch
    from moepatch.integrations.verl import hook as verl_hook

    os.environ["MOEPATCH_EXPERT_PARALLEL"] = str(degree)
    verl_hook.turn_on() if hook else moepatch.revert()
    lengths = {"max_token_len_per_gpu": 16, "infer_max_token_len_per_gpu": 16}  # several micro-batches
    engine = {"strategy": "fsdp2", "mixed_precision": {"param_dtype": "fp32"}, **lengths, **engine}
    model = {"use_remove_padding": True, "enable_gradient_checkpointing": True, **(model or {})}
    made = TrainingWorker(
        config.TrainingWorkerConfig(
            model_type=model_type,
            model_config=config.HFModelConfig(path=str(path), override_config={"attn_implementation": "sdpa"}, **model),
            engine_config=config.FSDPEngineConfig(use_torch_compile=False, **engine),
            optimizer_config=config.FSDPOptimizerConfig(
                optimizer=optimizer, lr=5.0 if optimizer == "SGD" else 0.01, clip_grad=0.1, total_training_steps=9
            ),
            checkpoint_config=CheckpointConfig(save_contents=["model", "optimizer", "extra", "hf_model"]),
        )
    )
    made.set_loss_fn(lambda model_output, **rest: sft_loss(None, model_output, **rest))
    if model_type == "value_model":  # verl loads these with flash attention only
        made.engine._build_module = lambda: transformers.AutoModelForTokenClassification.from_pretrained(path)
    torch.manual_seed(0)  # for adapters
    made.reset()
    return made


def batch(step, **settings):
    from verl.utils import tensordict_utils

    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    rows = [torch.randint(4, 32, (length + dist.get_rank(),), generator=generator) for length in (5, 8, 6)]
    columns = {"input_ids": rows, "position_ids": [torch.arange(len(row)) for row in rows]}
    columns["loss_mask"] = [torch.ones_like(row) for row in rows]
    nested = {name: torch.nested.as_nested_tensor(column, layout=torch.jagged) for name, column in columns.items()}
    return tensordict_utils.get_tensordict(nested, {"temperature": 0.8, **settings})


def train(made, step):
    """The norm before clipping."""
    from verl.utils import tensordict_utils

    return torch.tensor(tensordict_utils.get(made.train_batch(batch(step)), "metrics")["grad_norm"])


def log_probs(made):
    return made.infer_batch(batch(0, compute_loss=False))["log_probs"].values()


def synced(made, **options):
    """What the rollout engine would be sent."""
    return {name: tensor.detach().clone() for name, tensor in made.engine.get_per_tensor_param(**options)[0]}


def merged(folder):
    """What verl's merger makes of a checkpoint's shards."""
    from verl.model_merger.fsdp_model_merger import FSDPModelMerger

    merger = FSDPModelMerger.__new__(FSDPModelMerger)
    merger.config = type("Config", (), {"local_dir": str(folder)})
    size = merger._get_world_size()
    mesh, names = merger._extract_device_mesh_info(merger._load_rank_zero_state_dict(size), size)
    return merger._load_and_merge_state_dicts(size, *merger._calculate_shard_configuration(mesh, names), names)
