"""TRL's supervised and GRPO trainers."""

import pytest
import tokenizers
import torch
import transformers

import moepatch
from moepatch.hf.head.lazy import is_unread
from tests.models.zoo import SPECIMENS
from tests.trainers.harness import (
    BLOCK,
    LAYERS,
    STACKED,
    VOCABULARY,
    Recorder,
    assert_fused,
    assert_same,
    logged,
    need,
    tiny_model,
    tokens,
    training_arguments,
    unreached,
)
from tests.trainers.lora import one_layer, peft, randomise
from tests.trainers.test_layer import steps as layer_steps
from tests.trainers.test_replay import EXPERTS, counted
from tests.trainers.test_replay_cuts import CUT

pytestmark = pytest.mark.slow
WORDS = ["<pad>", "<eos>", *(f"w{n}" for n in range(2, VOCABULARY))]


@pytest.fixture
def trl():
    return need("trl")


def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def dataset(column, lengths):
    texts = [" ".join(WORDS[n] for n in tokens(seed, (length,)).tolist()) for seed, length in enumerate(lengths)]
    return need("datasets").Dataset.from_dict({column: texts})


def text_model():
    return tiny_model(output_router_logits=True, router_aux_loss_coef=0.1)


def vision_language_model():
    return SPECIMENS["qwen3_vl_moe"].build()


def mean_logit(prediction):
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    return {"mean_logit": float(abs(logits).mean())}


@pytest.mark.parametrize("loss_type", ["nll", "dft"])
@pytest.mark.parametrize("build", [text_model, vision_language_model])
def test_sft(trl, tmp_path, build, loss_type):
    def train():
        model, recorder = build(), Recorder()
        settings = training_arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
        data = dataset("text", [3, 6, 2, 5, 4, 4, 6, 3])
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**settings, loss_type=loss_type, gradient_checkpointing=loss_type == "nll"),
            train_dataset=data,
            eval_dataset=data.select(range(2)),
            processing_class=tokenizer(),
            compute_metrics=mean_logit,
            callbacks=[recorder],
        )
        trainer.train()
        trainer.evaluate()
        metrics = logged(trainer, "loss", "entropy", "mean_token_accuracy", "eval_loss", "eval_mean_logit")
        assert all(len(values) for values in metrics.values())
        return [*recorder.steps, metrics]

    stock = train()
    moepatch.apply(backend="triton")
    assert_same(train(), stock)
    assert_fused(LAYERS)


@pytest.mark.elsewhere(not STACKED, reason="transformers 4 is not replayed")
@pytest.mark.parametrize("adapters", [False, True], ids=["all trained", "adapters"])
def test_sft_with_its_defaults_keeps_the_replays(trl, tmp_path, adapters):
    """Those are checkpointing and the aux loss."""

    def train():
        model, recorder = one_layer(), Recorder()
        if adapters:
            config = peft.LoraConfig(r=3, target_modules=["q_proj", "o_proj"], target_parameters=EXPERTS)
            model = randomise(peft.get_peft_model(model, config))
        parts = {"train_dataset": dataset("text", [3, 6]), "processing_class": tokenizer(), "callbacks": [recorder]}
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**training_arguments(tmp_path, max_steps=1)), **parts)
        trainer.train()
        return [*recorder.steps, logged(trainer, "loss", "aux_loss")]

    stock = train()
    moepatch.apply(backend="triton")
    with counted("backward") as backward:
        assert_same(train(), stock)
    assert (backward.call_count, layer_steps("fallbacks")) == (CUT, {})


@pytest.mark.parametrize("reads_logits", [False, True], ids=["as_installed", "reading_the_logits"])
def test_trl_keeps_its_head_or_reads_our_logits(trl, tmp_path, reads_logits):
    """Newer releases run the head themselves. Older ones, and the distillation trainers, do as `Reading` does."""

    class Reading(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **rest):
            outputs = model(input_ids=inputs["input_ids"], labels=inputs["labels"])
            return outputs.loss + outputs.logits.square().mean()

    def train():
        model, recorder = text_model(), Recorder()
        settings = trl.SFTConfig(**training_arguments(tmp_path, max_steps=1), gradient_checkpointing=False)
        parts = {"train_dataset": dataset("text", [3, 6]), "processing_class": tokenizer(), "callbacks": [recorder]}
        (Reading if reads_logits else trl.SFTTrainer)(model, settings, **parts).train()
        return model, recorder.steps

    stock = train()[1]
    moepatch.apply(disable="all", enable="loss", backend="triton", strict=True)
    model, ours = train()
    assert_same(ours, stock)
    assert_fused({"loss"} if reads_logits else ())
    if "forward" in vars(model):
        assert unreached(model)[""].startswith("trl.") and unreached(model)[""].endswith("runs the head")
    assert is_unread(text_model()(input_ids=tokens(), labels=tokens()).logits)


def grpo(trl, folder, reward, **settings):
    """Each step's gradients, and the sampled completions."""
    recorder, sampled = Recorder(), []

    def rewards(completion_ids, **rest):
        sampled.append(completion_ids)
        return [reward(ids) for ids in completion_ids]

    arguments = training_arguments(folder, per_device_train_batch_size=4, **settings)
    trl.GRPOTrainer(
        tiny_model(),
        rewards,
        trl.GRPOConfig(**arguments, num_generations=2, max_completion_length=3, beta=0.0),
        train_dataset=dataset("prompt", [2, 4, 3, 3]),
        processing_class=tokenizer(),
        callbacks=[recorder],
    ).train()
    return recorder.steps, sampled


def test_grpo(trl, tmp_path):
    stock, stock_samples = grpo(trl, tmp_path, lambda ids: float(sum(ids)))
    moepatch.apply(backend="triton")
    ours, samples = grpo(trl, tmp_path, lambda ids: float(sum(ids)))
    assert samples == stock_samples
    assert_same(ours, stock)
    assert_fused(LAYERS)


@pytest.mark.parametrize("coefficient", [0.0, 0.1])
def test_grpo_without_advantages_trains_the_router_by_the_aux_loss_alone(trl, tmp_path, coefficient):
    if "router_aux_loss_coef" not in trl.GRPOConfig.__dataclass_fields__:
        pytest.skip("this release of TRL has no aux loss in GRPO")
    settings = {"router_aux_loss_coef": coefficient, "max_steps": 1}
    stock, _ = grpo(trl, tmp_path, lambda ids: 1.0, **settings)
    moepatch.apply(backend="triton")
    ours, _ = grpo(trl, tmp_path, lambda ids: 1.0, **settings)
    assert_fused(LAYERS)
    for steps in (stock, ours):
        assert bool(torch.any(steps[0][f"{BLOCK}.gate.weight"])) == bool(coefficient)
    if coefficient:
        assert_same(ours, stock)
