"""Commands that train a tiny model on two ranks through a framework."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from daemons import free_port

PROGRAMS = Path(__file__).parent / "programs"
PREFIX = (sys.executable, "-m", "offloadd", "run")
SECONDS = 280


def save_model(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        num_attention_heads=2, pad_token_id=0, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def write_config(output, stage, **more):
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu", "pin_memory": False}}
    zero |= {"reduce_bucket_size": 1e6, "stage3_gather_16bit_weights_on_model_save": True}
    output.mkdir(parents=True, exist_ok=True)
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 2}
    config |= {"gradient_accumulation_steps": 2, "gradient_clipping": 0.3}
    (path := output / "ds_config.json").write_text(json.dumps(config | more))
    return path


def torchrun():
    return [
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port",
        free_port(),
    ]


@dataclasses.dataclass(frozen=True)
class Trl:
    """With a stage of None, it runs under DDP."""

    stage: int | None
    method: str
    flags: tuple[str, ...] = ()

    def command(self, model, output, checkpoint):
        words = [*torchrun(), PROGRAMS / "trl_training.py", self.method, model, output, *self.flags]
        auto = {"bf16": {"enabled": "auto"}, "train_batch_size": "auto"}
        words += ["--deepspeed", write_config(output, self.stage, **auto)] if self.stage else []
        return words + (["--checkpoint", checkpoint] if checkpoint else [])


@dataclasses.dataclass(frozen=True)
class Accelerate:
    """With a stage of None, it runs under DDP."""

    stage: int | None

    def command(self, model, output, checkpoint):
        if self.stage is None:
            return [*torchrun(), PROGRAMS / "accelerate_loop.py", model, output]
        return [
            *("accelerate", "launch", "--num_processes=2", "--main_process_port", free_port()),
            *("--use_deepspeed", "--deepspeed_config_file", write_config(output, self.stage)),
            *(PROGRAMS / "accelerate_loop.py", model, output),
            *(["--checkpoint", checkpoint] if checkpoint else []),
        ]


@dataclasses.dataclass(frozen=True)
class Plain:
    stage: int

    def command(self, model, output, checkpoint):
        return [
            *("deepspeed", "--num_gpus=2", "--master_port", free_port()),
            *(PROGRAMS / "deepspeed_loop.py", model, output),
            *("--deepspeed_config", write_config(output, self.stage)),
            *(["--checkpoint", checkpoint] if checkpoint else []),
        ]


def execute(command, programs=Path(sys.executable).parent):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    variables["PATH"] = os.pathsep.join([str(programs), os.environ["PATH"]])
    return subprocess.run(
        ["timeout", str(SECONDS), *map(str, command)],
        env=os.environ | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def train(case, model, output, checkpoint=None, prefix=PREFIX):
    """Returns the loss and the gradient norm of each step, by its number."""
    result = execute([*prefix, *case.command(model, output, checkpoint)])
    assert result.returncode == 0, result.stdout[-6000:]
    if (path := output / "log.json").exists():
        log = json.loads(path.read_text())
    else:
        log = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return {each["step"]: (each["loss"], each["grad_norm"]) for each in log if "grad_norm" in each}


def distance(found, wanted):
    """The largest difference in a loss or a norm of `found`. Above 1 it is relative."""
    assert found
    ours, theirs = (torch.tensor([log[step] for step in found]) for log in (found, wanted))
    return ((ours - theirs).abs() / theirs.abs().clamp(min=1)).max().item()


def saved_weights(output):
    (path,) = output.glob("*model.safetensors")
    return safetensors.torch.load_file(path)


def expect_same_bits(first, second):
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=0)


def expect_loadable(output):
    """Stock from_pretrained must find every weight that was saved, with its values."""
    model = transformers.AutoModelForCausalLM.from_pretrained(output, dtype="auto")
    loaded = {name.replace(".default", ""): tensor for name, tensor in model.state_dict().items()}
    for name, tensor in saved_weights(output).items():
        assert torch.equal(loaded[name.removeprefix("base_model.model.")].to(tensor), tensor), name
