"""Habits of scripts and estimators that were written for older images."""

import pytest

from support.scripts import findings_in

SHARDING = """
    import argparse

    parser = argparse.ArgumentParser()
    parser.add_argument("--sharding")
    parser.parse_known_args()
"""


@pytest.mark.parametrize(
    ("value", "warned"),
    [
        ('"full_shard auto_wrap"', True),
        ("'full_shard auto_wrap'", True),
        ("full_shard auto_wrap", False),
        ('"this" or "that"', False),
    ],
)
def test_quotes_that_an_older_toolkits_shell_removed_get_a_warning(tmp_path, value, warned):
    findings = findings_in(tmp_path, SHARDING, hyperparameters={"sharding": value})
    assert [one.rule for one in findings] == ["hyperparameter-value"] * warned
    assert all("quotes" in one.message + one.fix for one in findings)


def test_an_old_fsdp_setting_is_sent_to_its_new_place_and_not_dropped(tmp_path):
    script = """
        from transformers import TrainingArguments

        TrainingArguments("out", fsdp_transformer_layer_cls_to_wrap="Block")
    """
    [finding] = findings_in(tmp_path, script)
    assert "fsdp_config" in finding.fix


def test_a_package_is_asked_for_by_its_name_on_the_index(tmp_path):
    [finding] = findings_in(tmp_path, "import pl_bolts\n")
    assert "lightning-bolts" in finding.fix
