"""`offloadctl plan` with a model's config.json and a DeepSpeed config."""

import json

import pytest
import torch
import transformers

MEMORY = "--memory=4TiB"
TYPES = "gemma gemma2 gemma3_text llama mistral mixtral phi3 qwen2 qwen3 qwen3_moe"


@pytest.mark.parametrize("kind", TYPES.split())
def test_a_config_gives_the_count_of_the_real_model(daemon, tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for path in (tmp_path, tmp_path / "config.json"):
        found = daemon.ask("plan", path, MEMORY)["parameters"]
        assert found == pytest.approx(model.num_parameters(), rel=1e-4)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({}, "--dtype=float32"),
        ({"bf16": {"enabled": True}, "communication_data_type": "fp32"}, "--fp32-gradients"),
        ({"bf16": {"enabled": "auto"}, "gradient_accumulation_steps": "auto"}, "--accumulate"),
        ({"fp16": {"enabled": True}, "optimizer": {"type": "Lion"}}, "--optimizer=lion"),
        (
            {"train_batch_size": 8, "train_micro_batch_size_per_gpu": "2"},
            "--dtype=float32 --accumulate",
        ),
        (
            {
                "bf16": {"enabled": "True"},
                "zero_optimization": {
                    "stage": "3",
                    "offload_optimizer": {"device": "nvme"},
                    "offload_param": {"device": "cpu"},
                },
            },
            "--sharded --storage=nvme --weights-on=cpu",
        ),
    ],
)
def test_a_deepspeed_config_stands_for_flags(daemon, tmp_path, config, flags):
    def needs(*more):
        answer = daemon.ask("plan", "1B", "--ranks=2", MEMORY, *more)
        return [answer[f"{place}_bytes"] for place in ("ram", "nvme", "gpu")]

    (path := tmp_path / "ds.json").write_text(f"// Ours\n{json.dumps(config)}", "utf-8-sig")
    assert needs("--config", path) == needs(*flags.split()) != needs()


def test_files_that_say_too_little_are_refused(daemon, tmp_path):
    path = tmp_path / "config.json"
    for text, words, said in [
        ('{"model_type": "t5"}', (path,), "give its safetensors"),
        ('{"model_type": "llama"}', (path,), "hidden_size"),
        ('{"zero_optimization": {}}', (path,), "--config"),
        ('{"model_type": "llama"}', ("7B", "--config", path), "describes a model"),
        ('{"bf16": {},}', ("7B", "--config", path), "Trailing commas"),
    ]:
        path.write_text(text)
        assert said in daemon.ctl("plan", *words).stderr
