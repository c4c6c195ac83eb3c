"""Megatron-Core's GPT under offloadd and under its own optimizer, on 4 ranks.

Without a GPU, the device is SIMULATED.
"""

import importlib.util
import runpy

import offloadd
import pytest
import torch
from daemons import ROOT
from forked import succeed
from reference import largest_error, same_bits

pytestmark = [
    pytest.mark.long,
    pytest.mark.usefixtures("ranks_device"),
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
]
LENGTH, WORDS = 8, 32


class Run:
    def __init__(self, ours, tp=1, pp=1, ep=1, experts=None, dtype=torch.float32):
        from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs
        from megatron.core.transformer import TransformerConfig

        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        self.state, half = parallel_state, dtype == torch.bfloat16
        config = TransformerConfig(
            **{"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4},
            **{"hidden_dropout": 0, "attention_dropout": 0, "init_method_std": 0.2},
            **{"bf16": half, "params_dtype": dtype, "pipeline_dtype": dtype},
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            expert_model_parallel_size=ep,
            num_moe_experts=experts,
            add_bias_linear=not experts,
            use_cpu_initialization=True,
            batch_p2p_sync=False,
            finalize_model_grads_func=distributed.finalize_model_grads,
        )
        torch.manual_seed(0)
        model = GPTModel(
            *(config, gpt_layer_specs.get_gpt_layer_local_spec(experts), WORDS, LENGTH),
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=True,
        ).to(torch.get_default_device(), dtype)
        wrapping = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self.model = distributed.DistributedDataParallel(config, wrapping, model)
        settings = optimizer.OptimizerConfig(
            lr=0.01, adam_eps=1e-4, clip_grad=0.1, bf16=half, log_num_zeros_in_grad=True
        )
        make = (offloadd.megatron if ours else optimizer).get_megatron_optimizer
        self.optimizer = make(settings, [self.model])

    def step(self, number):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        draw = torch.Generator().manual_seed(100 * number + self.state.get_data_parallel_rank())

        def forward(_data, model):
            tokens = torch.randint(WORDS, (2, LENGTH), generator=draw, device="cpu")
            tokens = tokens.to(torch.get_default_device())
            mask = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
            out = model(tokens, torch.arange(LENGTH).expand(2, -1), mask, labels=tokens.roll(1, 1))
            return out, lambda losses: (losses.float().mean(), {})

        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            **{"forward_step_func": forward, "data_iterator": None, "model": self.model},
            **{"num_microbatches": 2, "seq_length": LENGTH, "micro_batch_size": 2},
        )
        return self.optimizer.step()

    def states(self):
        """This rank's weights and moments."""
        chain = getattr(self.optimizer, "chained_optimizers", None)
        entries = {}
        for inner in (each.optimizer for each in chain or [self.optimizer]):
            params = [param for group in inner.param_groups for param in group["params"]]
            entries |= {params[i]: entry for i, entry in inner.state_dict()["state"].items()}
        return [
            tensor.detach().float().clone()
            for p in self.model.parameters()
            for entry in [entries[getattr(p, "main_param", p)]]
            for tensor in (p, entry["exp_avg"], entry["exp_avg_sq"])
        ]

    def sharded(self, is_loading):
        group = self.state.get_data_parallel_group(with_context_parallel=True)
        model = self.model.module.sharded_state_dict(metadata={"dp_cp_group": group})
        return {"model": model, "optimizer": self.optimizer.sharded_state_dict(model, is_loading)}

    def save(self, folder):
        from megatron.core import dist_checkpointing

        folder.mkdir(exist_ok=True)
        torch.distributed.barrier()
        dist_checkpointing.save(self.sharded(False), str(folder))

    def load(self, folder):
        from megatron.core import dist_checkpointing

        loaded = dist_checkpointing.load(self.sharded(True), str(folder))
        self.model.module.load_state_dict(loaded["model"])
        self.optimizer.load_state_dict(loaded["optimizer"])


def on_device(_rank, function, *arguments):
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    else:
        runpy.run_path(str(ROOT / "tests/sim/megatron_on_cpu.py"))["begin"]()
    function(*arguments)


def compare(layouts):
    for layout in layouts:
        found = []
        for ours in (True, False):
            run = Run(ours, **layout)
            found.append(([run.step(number) for number in range(3)], run.states()))
        bound = 0.05 if "dtype" in layout else 1e-4
        for ours, theirs in zip(found[0][0], found[1][0], strict=True):
            assert ours[0] and theirs[0]  # noqa: PT018
            assert 0.1 < ours[1] == pytest.approx(float(theirs[1]), rel=bound), layout
        assert found[0][0][0][2] == found[1][0][0][2], layout
        assert largest_error(found[0][1], found[1][1]) < 10 * bound, layout


def test_it_matches_megatrons_own_optimizer():
    layouts = [{"tp": 2}, {"tp": 2, "pp": 2}, {"ep": 2, "experts": 4}]
    succeed(4, on_device, compare, [*layouts, {"tp": 2, "dtype": torch.bfloat16}])


def move_between_layouts(folder):
    first = Run(True, tp=2, dtype=torch.bfloat16)
    for number in range(2):
        first.step(number)
    first.save(folder / "first")
    first.step(2)
    expected = first.states()
    second = Run(True, pp=2, dtype=torch.bfloat16)
    second.load(folder / "first")
    second.save(folder / "second")
    third = Run(True, tp=2, dtype=torch.bfloat16)
    third.load(folder / "second")
    third.step(2)
    assert same_bits(third.states(), expected)

    third.optimizer.config.use_distributed_optimizer = True
    with pytest.raises(offloadd.ConfigError, match="turn use_distributed_optimizer off"):
        offloadd.megatron.get_megatron_optimizer(third.optimizer.config, [third.model])


def test_its_distributed_checkpoints_resume_exactly_through_another_layout(tmp_path):
    succeed(4, on_device, move_between_layouts, tmp_path)
