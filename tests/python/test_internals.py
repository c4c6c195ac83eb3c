"""Private names of torch and transformers whose loss would go unnoticed.

Reading a name that has gone raises, so the other tests show it. Setting one, overriding one or
asking whether it exists would silently do nothing.
"""

import ast
import inspect

import pytest
import torch
import transformers
from offloadd import _internals, hf
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_state
from torch.distributed.tensor import DTensor

# Each name that _internals.py assigns to, and code that must still read it.
ASSIGNED = {
    "_active_ddp_module": torch.nn.parallel.DistributedDataParallel,
    "_backward_hooks": torch.Tensor.register_hook,
    "_comm_ctx": _fsdp_state,
    "_created_lr_scheduler": transformers.Trainer,
    "_local_tensor": DTensor.to_local,
    "_n_gpu": transformers.TrainingArguments,
    "_opt_called": torch.optim.lr_scheduler.LRScheduler,
    "_post_accumulate_grad_hooks": torch.Tensor.register_post_accumulate_grad_hook,
    "_train_batch_size": transformers.Trainer,
    "_unflatten_optim_state_dict": state_dict._load_optim_state_dict,
}
LOOKED_FOR = {
    "_is_hf_initialized": transformers.PreTrainedModel,
    "_torchdynamo_orig_callable": torch._dynamo.eval_frame,
    "all_gather_outputs": _fsdp_param,
    _internals.BACKWARD_FUNCTION: torch.autograd.graph,
    _internals.TRAINING_LOOP_METHOD: transformers.Trainer,
    _internals.UPLOAD_METHOD: transformers.Trainer,
}


@pytest.mark.parametrize("name", ASSIGNED | LOOKED_FOR)
def test_the_library_still_uses_the_name(name):
    assert name in inspect.getsource((ASSIGNED | LOOKED_FOR)[name])


def test_each_assigned_name_is_checked():
    nodes = ast.walk(ast.parse(inspect.getsource(_internals)))
    stored = {n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
    private = {name for name in stored if name.startswith("_") and not name.startswith("__")}
    assert private - {"_group", "_timeout"} == set(ASSIGNED)  # Ours, and one that C++ guards.


def test_each_method_of_our_trainer_overrides_one_of_the_stock_trainer():
    methods = {name for name, value in vars(hf.Trainer).items() if callable(value)}
    assert methods - set(dir(transformers.Trainer)) == {"_arguments_class"}
