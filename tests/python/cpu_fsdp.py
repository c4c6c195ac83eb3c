"""In torch 2.6, FSDP2 runs only on GPUs, and the engine refuses it elsewhere. Importing this makes
up for three things that the CPU lacks there, so that stage 3 is tested against that FSDP2 too."""

import torch
import torch.distributed as dist

if not hasattr(torch.cpu.Stream, "record_event"):
    import torch.distributed.fsdp  # Defines the operator.

    torch.cpu.Stream.record_event = lambda _stream: None
    torch.cpu.Stream.wait_event = lambda _stream, _event: None
    split = torch.ops.fsdp.split_with_sizes_copy
    reduce_scatter = dist.reduce_scatter_tensor

    def split_unseen(*arguments, out, **options):
        """As on a GPU, autograd must not take gathering a weight again for a change to it."""
        split(*arguments, out=[tensor.data for tensor in out], **options)

    def reduce_scatter_with_mean(output, input, op=dist.ReduceOp.SUM, group=None, async_op=False):
        """Asked for the mean, that version's gloo gives the sum."""
        if output.is_cpu and op == dist.ReduceOp.AVG:
            input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
        return reduce_scatter(output, input, op, group, async_op)

    split_unseen.overloads = list  # Importing Inductor asks every operator for them.
    torch.ops.fsdp.split_with_sizes_copy = split_unseen
    dist.reduce_scatter_tensor = reduce_scatter_with_mean
