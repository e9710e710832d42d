"""Routing replay and load statistics in verl's FSDP2 engine. One launch of `routing_jobs` on two ranks serves all."""

import importlib.util
import json

import pytest

from tests.verl.launch import on_ranks, write_models

pytestmark = [pytest.mark.slow, pytest.mark.elsewhere(not importlib.util.find_spec("verl"), reason="run by .ci/verl")]
CHECKS = [
    "r3_packed_and_padded_to_a_bucket",
    "r3_in_padded_rows",
    "r3_with_dense_ids_and_one_expert_for_each_token",
    "r2_records_in_the_order_of_the_batch",
    "r2_in_a_ppo_actor",
    "r2_leaves_a_lora_reference_alone",
    "bad_settings_are_named",
    "bad_ids_stop_the_step_before_its_backward",
    "flash_attention_is_told_the_bounds",
    "uploaded_columns_keep_their_shapes",
    "ids_may_have_holes_between_their_rows",
    "ulysses",
    "nothing_is_added_unless_asked",
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    write_models(folder)
    variables = {"JOB_CHECKS": json.dumps(CHECKS), "MOEPATCH_BACKEND": "reference", "MOEPATCH_VERL_LOAD": 1}
    return folder, on_ranks(("-m", "tests.verl.routing_jobs"), folder, folder, 2, **variables)


@pytest.mark.parametrize("check", CHECKS)
def test_in_verl(launch, check):
    folder, ranks = launch
    if not all((folder / f"{check}-passed-{rank}").exists() for rank in range(2)):
        pytest.fail("\n".join(rank.stderr[-3000:] for rank in ranks), pytrace=False)
