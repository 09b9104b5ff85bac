"""What took the place of a name that a library dropped. Whether it is dropped is read from the library."""

from smrun.script.usage import package_of

_TRAINING_LOOP = (
    "That is an argument of the Hugging Face Trainer: use transformers.Trainer, or give Lightning's"
)
_IN_SFT_CONFIG = "Pass it to SFTConfig, and that as `args`"
_QUANTIZATION = "Pass quantization_config=BitsAndBytesConfig({}=True)"

RENAMED: dict[str, dict[str, str]] = {
    "transformers": {
        "evaluation_strategy": "Rename it to eval_strategy",
        "warmup_ratio": "Rename it to warmup_steps, which takes a ratio as a number below 1",
        "overwrite_output_dir": "Remove it: the Trainer writes to output_dir whatever is there",
        "logging_dir": "Remove it, and set the variable TENSORBOARD_LOGGING_DIR to place TensorBoard's files",
        "tokenizer": "Rename it to processing_class",
        "fsdp_transformer_layer_cls_to_wrap": 'Move it to fsdp_config={"transformer_layer_cls_to_wrap": ...}',
        "fsdp_min_num_params": 'Move it to fsdp_config={"min_num_params": ...}',
        "no_cuda": "Rename it to use_cpu",
        "per_gpu_train_batch_size": "Rename it to per_device_train_batch_size",
        "per_gpu_eval_batch_size": "Rename it to per_device_eval_batch_size",
        "group_by_length": 'Use train_sampling_strategy="group_by_length"',
        "save_safetensors": "Remove it: models are always saved as safetensors",
        "push_to_hub_token": "Rename it to hub_token",
        "load_in_8bit": _QUANTIZATION.format("load_in_8bit"),
        "load_in_4bit": _QUANTIZATION.format("load_in_4bit"),
        "use_flash_attention_2": 'Use attn_implementation="flash_attention_2"',
        "AdamW": "Use torch.optim.AdamW",
        "adamw_hf": 'Use "adamw_torch"',
        "deepspeed": "Import from transformers.integrations.deepspeed",
        "AutoModelWithLMHead": "Use AutoModelForCausalLM, AutoModelForMaskedLM or AutoModelForSeq2SeqLM",
        "AutoModelForVision2Seq": "Use AutoModelForImageTextToText",
        "send_example_telemetry": "Remove the import and the call",
    },
    "trl": {
        "max_seq_length": "Set max_length in SFTConfig",
        "dataset_text_field": _IN_SFT_CONFIG,
        "dataset_kwargs": _IN_SFT_CONFIG,
        "packing": _IN_SFT_CONFIG,
        "DataCollatorForCompletionOnlyLM": "Set completion_only_loss=True in SFTConfig",
        "commands": "Import TrlParser from trl",
    },
    "peft": {"prepare_model_for_int8_training": "Rename it to prepare_model_for_kbit_training"},
    "datasets": {"load_metric": "Use evaluate.load"},
    "huggingface_hub": {"HfFolder": "Use huggingface_hub.get_token", "Repository": "Use HfApi.upload_folder"},
    "lightning": {
        "gpus": 'Use accelerator="gpu" and devices',
        "resume_from_checkpoint": "Pass ckpt_path to trainer.fit",
        "train": "Call trainer.fit(module, dataloader), or use transformers.Trainer",
        "DDPPlugin": "Use DDPStrategy, from the `strategies` module",
        "replace_sampler_ddp": "Rename it to use_distributed_sampler",
        **dict.fromkeys(
            (
                "model",
                "args",
                "train_dataset",
                "eval_dataset",
                "data_collator",
                "tokenizer",
                "compute_metrics",
            ),
            f"{_TRAINING_LOOP} trainer.fit a LightningModule and its data loaders",
        ),
    },
}


def replacement(path: str, name: str) -> str:
    package = package_of(path)
    # TRL's classes derive from those of transformers.
    inherited = RENAMED["transformers"] if package == "trl" else {}
    return (inherited | RENAMED.get(package, {})).get(name, "")
