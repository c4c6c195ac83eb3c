import base64
import json

import offloadd
import pytest
from offloadd.__main__ import main
from offloadd._config import rules
from offloadd._config.config import Config

PLAIN = {
    "train_batch_size": 8,
    "gradient_clipping": 0.5,
    "fp16": {"enabled": True, "loss_scale_window": 1000},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "betas": [0.8, 0.9]}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 2000000},
}
TEXT = json.dumps(PLAIN, indent=2)
HJSON = """# no braces
train_batch_size: "8" // a comment
gradient_clipping: .5,
fp16: { enabled: True,
  /* another */ loss_scale_window: 1e3, }
optimizer: { type: AdamW
  params: { lr: "1e-3", betas: [0.8, "0.9",] } }
zero_optimization: { "stage": 2.0
  "reduce_bucket_size": "2e6" }
"""


@pytest.fixture
def judge(tmp_path, capsys):
    def run(config):
        path = tmp_path / "ds_config.json"
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        status = main(["config", str(path)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


def settings_in(printed):
    return json.loads(printed.partition("Effective settings:")[2])


@pytest.mark.parametrize(
    "data",
    [
        HJSON.encode(),
        HJSON.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        ("// caf\xe9\n" + TEXT).encode("latin-1"),
        TEXT.replace("true", '"true"').encode(),
    ],
)
def test_every_spelling_of_a_file_means_the_same(judge, data):
    assert settings_in(judge(data)[1]) == settings_in(judge(PLAIN)[1])


def test_it_takes_a_dict_text_and_base64():
    for source in (TEXT, base64.urlsafe_b64encode(TEXT.encode()).decode()):
        assert Config(source).values == Config(PLAIN).values


def test_the_report_has_every_key_and_the_defaults_and_touches_nothing(judge, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "swap"), "buffer_count": 4}
    zero = {"stage": 3, "offload_optimizer": nvme, "stage3_prefetch_bucket_size": 15099494.4}
    status, printed = judge(
        {"gradient_clipping": "auto", "zero_optimization": zero, "aio": {"queue_depth": 8}}
    )
    assert status == 0
    for line in ("no effect  aio.queue_depth", "honoured   zero_optimization.stage: 3"):
        assert line in printed
    settings = settings_in(printed)
    assert (settings["gradient_clipping"], settings["fp16"]["hysteresis"]) == ("auto", 2)
    assert not (tmp_path / "swap").exists()


def test_old_spellings_are_honoured():
    config = Config(
        {
            "bfloat16": {"enabled": True},
            "optimizer": {"type": "adam", "params": {"max_grad_norm": 3, "torch_adam": True}},
            "zero_optimization": {"stage": 3, "cpu_offload": True, "cpu_offload_params": True},
        }
    ).check()
    assert (config["bf16.enabled"], config["gradient_clipping"]) == (True, 3)
    assert config["zero_optimization.offload_param.device"] == "cpu"
    assert config["optimizer.params.weight_decay"] == 0.01
    assert Config({"zero_optimization": True})["zero_optimization.stage"] == 1


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (optimizer("Lamb"), "optimizer.type: Lamb is not"),
        (optimizer("OneBitAdam", freeze_step=2), "1-bit Adam is not"),
        (optimizer("muon"), "Muon is not"),
        (optimizer("RMSprop"), "'RMSprop' is not"),
        (optimizer("Adam", amsgrad=True), "optimizer.params.amsgrad: AMSGrad"),
        (optimizer("Adam", weight_decy=0.1), "mean optimizer.params.weight_decay?"),
        (optimizer("Adam", betas=[0.9]), "params.betas: is [0.9], but must be two numbers"),
        (optimizer("Adam", lr=-1), "params.lr: is -1"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "belongs at optimizer.params.lr"),
        ({"optimizer": {"params": {}}}, "optimizer.type: is missing"),
        ({"scheduler": {"type": "WarmupDecay"}}, "Try WarmupDecayLR"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "params.total_num_steps: is missing"),
        ({"zero_optimization": {"zenflow": {"topk_ratio": 0.1}}}, "zenflow: ZenFlow"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow: ZenFlow"),
        ({"zero_optimization": {"stage": "${stage}"}}, "template"),
        ({"zero_optimization": {"stage": 1.5}}, "stage: is 1.5"),
        ({"zero_optimization": {"gradient_clipping": 2}}, "belongs at gradient_clipping"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "quantized"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme_path"),
        ({"fp16": {"enabeld": True}}, "mean fp16.enabled?"),
        ({"fp16": True}, "must be a section"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "beside fp16"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "contradicts bf16.enabled"),
        ({"amp": {"enabled": True}}, "amp: Apex"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size"),
        ({"train_batch_size": 6, "train_micro_batch_size_per_gpu": 4}, "not a multiple"),
        (b'{"a": 1, "a": 2}', "'a' is given twice"),
        (b'{"fp16": {"enabled": true', "is not JSON or Hjson"),
        (b"[1]", "one object"),
        (b"", "one object"),
    ],
)
def test_a_refusal_names_the_key_and_the_cause(judge, config, message):
    status, printed = judge(config)
    assert (status, message in printed) == (1, True), printed


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"offload_optimizer": {"device": "cpu"}}, "at zero_optimization.offload_optimizer"),
        ({"micro_batch_size_per_gpu": 1}, "mean train_micro_batch_size_per_gpu?"),
        ({"zero_optimization": {"stage3_max_live_paramters": 1}}, "stage3_max_live_parameters?"),
        ({"max_grad_norm": 0.5}, "at gradient_clipping"),
        ({"wandb": {"enabled": True}}, "wandb: has no effect"),
        ({"a\x1b[2J": 1}, "a\\u001b[2J: is not"),
    ],
)
def test_a_slip_that_deepspeed_ignores_is_warned_of(judge, config, message):
    status, printed = judge(config)
    assert status == 0
    assert any(line.startswith("warning") and message in line for line in printed.splitlines())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 3, None), (3, 4)),
        ((24, None, 2), (6, 2)),
        ((None, 3, 2), (3, 2)),
        ((24, None, None), (12, 1)),
        ((None, 3, "auto"), (3, 1)),
        ((None, None, 2), "needs train_batch_size"),
        ((9, 3, None), "times 2 ranks"),
        ((1, None, None), "times 2 ranks"),
        (("auto", "auto", 1), "Only Trainer and Accelerate"),
    ],
)
def test_the_batch_triple_on_two_ranks(given, expected):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = Config(dict(zip(names, given, strict=True)))
    if isinstance(expected, tuple):
        assert rules.batch_sizes(config, 2) == expected
    else:
        with pytest.raises(offloadd.ConfigError, match=expected):
            rules.batch_sizes(config, 2)
