"""What transformers itself runs a model in: Trainer, gradient checkpointing and generate."""

import pytest
import torch
import transformers

import moepatch
from tests.trainers.harness import (
    LAYERS,
    Recorder,
    assert_fused,
    assert_same,
    calls,
    logged,
    need,
    step,
    tiny_model,
    tokens,
    training_arguments,
    whole,
)


def pad(examples):
    ids = torch.nn.utils.rnn.pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def test_trainer_with_accumulation_padding_and_the_aux_loss(tmp_path):
    need("accelerate")
    data = [{"input_ids": tokens(n, (n,)).cpu()} for n in (3, 8, 2, 6, 5, 4, 7, 3)]

    def train():
        model, recorder = tiny_model(output_router_logits=True, router_aux_loss_coef=0.1), Recorder()
        settings = training_arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2)
        arguments = transformers.TrainingArguments(**settings)
        trainer = transformers.Trainer(model, arguments, data_collator=pad, train_dataset=data, callbacks=[recorder])
        trainer.train()
        evaluation = {"eval_loss": torch.tensor(trainer.evaluate(data[:2])["eval_loss"])}
        return [*recorder.steps, logged(trainer, "loss"), evaluation]

    stock = train()
    moepatch.apply(backend="triton")
    assert_same(train(), stock)
    assert_fused()
    assert calls()["experts"] == 5


@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non_reentrant"])
def test_gradient_checkpointing(reentrant):
    def run():
        model = tiny_model(router_aux_loss_coef=0.1)
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
        return step(model, output_router_logits=True)

    stock = run()
    moepatch.apply(backend="triton")
    assert_same(run(), stock)
    assert_fused()
    assert calls()["experts"] == 2


def test_greedy_generation_with_a_cache_and_left_padding():
    model, prompts = tiny_model(eos_token_id=None).eval(), tokens(shape=(2, 4))
    prompts[0, :2] = 0

    def generate():
        return model.generate(
            prompts,
            attention_mask=(prompts != 0).long(),
            max_new_tokens=4,
            do_sample=False,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )

    stock = generate()
    moepatch.apply(backend="triton")
    ours = generate()
    assert torch.equal(ours.sequences, stock.sequences)
    assert_same(*([{"logits": whole(logits)} for logits in result.logits] for result in (ours, stock)))
    assert_fused(LAYERS)
    assert calls()["experts"] == 4
