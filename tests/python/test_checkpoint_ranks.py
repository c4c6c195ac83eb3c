import resource

import offloadd
import pytest
import torch
import torch.distributed as dist
from daemons import Daemon
from forked import Ranks, succeed
from reference import Gpt, parameters, randomize_grads, read_safetensors, same_bits, snapshot


def trainer(rank, seed, bucket_size, addresses, **options):
    torch.manual_seed(seed)
    model = Gpt().bfloat16()
    optimizer = offloadd.AdamW(
        model.named_parameters(), lr=0.01, address=addresses[rank % len(addresses)], **options
    )
    return model, optimizer, offloadd.DataParallel(model, optimizer, bucket_size)


def train(rank, optimizer, wrapped, steps):
    for step in steps:
        for turn in range(2):
            wrapped(Gpt.batch(step, turn, rank)).backward()
        optimizer.step(extra=b"rank %d" % rank)


def train_and_save(rank, addresses, folder):
    model, optimizer, wrapped = trainer(rank, 0, 500, addresses, storage="nvme", job="saver")
    train(rank, optimizer, wrapped, range(3))
    at_save = snapshot(optimizer, model.parameters())
    future = optimizer.save(folder, wait=False)
    train(rank, optimizer, wrapped, range(3, 6))
    future.result()
    return at_save, snapshot(optimizer, model.parameters())


def load_and_train(rank, addresses, folder, bucket_size):
    model, optimizer, wrapped = trainer(rank, 1, bucket_size, addresses)
    optimizer.load(folder)
    loaded, extra = snapshot(optimizer, model.parameters()), optimizer.last_step.extra
    train(rank, optimizer, wrapped, range(3, 6))
    return loaded, snapshot(optimizer, model.parameters()), extra


@pytest.mark.long
def test_saved_on_4_ranks_it_loads_on_1_3_4_and_8(tmp_path):
    with (
        Daemon("--nvme-dir", tmp_path / "a") as first,
        Daemon("--nvme-dir", tmp_path / "a") as second,
    ):
        nodes = [first.address, second.address]
        at_save, at_end = succeed(4, train_and_save, nodes, tmp_path / "saved")[0]
        for size, bucket_size in ((1, None), (3, 77), (4, 500), (8, 4096)):
            results = succeed(size, load_and_train, nodes, tmp_path / "saved", bucket_size)
            for rank, (loaded, trained, extra) in enumerate(results):
                assert same_bits(loaded, at_save)
                assert extra == b"rank %d" % (rank % 4)
                assert size != 4 or same_bits(trained, at_end)

        names = [name for name, _ in Gpt().named_parameters()]
        assert "give --address for each" in first.ctl("export", "saver", tmp_path / "w").stderr
        for source, expected in ((tmp_path / "saved", at_save), ("saver", at_end)):
            first.ask("--address", second.address, "export", source, tmp_path / "w")
            values = read_safetensors(tmp_path / "w" / "model.safetensors")
            assert same_bits([values[name] for name in names], expected[: len(names)])


def save_with_one_rank_failing(rank, address, folder, how):
    params = parameters((40_000,))
    optimizer = offloadd.AdamW(params, process_group=dist.group.WORLD, address=address)
    optimizer.save(folder)
    randomize_grads(params)
    optimizer.step()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if how == f"rank {rank} is out of space":
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    with pytest.raises(offloadd.StorageError) as caught:
        optimizer.save(folder / "elsewhere" if (how, rank) == ("not shared", 1) else folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    optimizer.load(folder)
    return str(caught.value), optimizer.last_step.number


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("rank 0 is out of space", "master-0-0"),
        ("rank 2 is out of space", "master-0-2"),
        ("not shared", "that they share"),
    ],
)
def test_a_save_that_fails_on_one_rank_fails_on_all_and_keeps_the_last(daemon, tmp_path, how, said):
    for message, number in succeed(3, save_with_one_rank_failing, daemon.address, tmp_path, how):
        assert said in message
        assert number == 0


def load_with_one_file_damaged(rank, address, folder):
    params = parameters((1_200_000,))
    optimizer = offloadd.AdamW(params, process_group=dist.group.WORLD, address=address)
    optimizer.save(folder)
    randomize_grads(params)
    optimizer.step()
    expected = snapshot(optimizer, params)
    if rank == 0:
        with next(folder.glob("*/exp_avg_sq-0-1.*")).open("r+b") as file:
            file.seek(-1, 2)
            file.write(b"x")
    dist.barrier()
    with pytest.raises(offloadd.StorageError, match="exp_avg_sq-0-1"):
        optimizer.load(folder)
    return same_bits(snapshot(optimizer, params), expected)


def test_damage_that_one_rank_finds_leaves_all_as_they_were(daemon, tmp_path):
    assert succeed(2, load_with_one_file_damaged, daemon.address, tmp_path) == [True, True]


def two_stages(rank, address, folder):
    stage = rank % 2
    model_group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    data_group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][stage]
    torch.manual_seed(stage)
    params = parameters((50 + stage,), (9,))
    params[1].tensor_model_parallel = True
    named = zip((f"layer{stage}", "split"), params, strict=True)
    optimizer = offloadd.AdamW(
        named, process_group=data_group, model_parallel_group=model_group, address=address
    )
    randomize_grads(params)
    optimizer.step()
    expected = snapshot(optimizer, params)
    optimizer.save(folder)
    optimizer.step()
    optimizer.load(folder)
    return same_bits(snapshot(optimizer, params), expected), params[1].detach()


def test_model_parallel_stages_make_one_checkpoint(daemon, tmp_path):
    results = Ranks(4, two_stages, daemon.address, tmp_path).results()
    assert [same for same, _ in results] == [True] * 4
    assert "--stage N" in daemon.ctl("export", tmp_path, tmp_path / "w").stderr
    daemon.ask("export", tmp_path, tmp_path / "w", "--stage", "1")
    assert torch.equal(
        read_safetensors(tmp_path / "w" / "model.safetensors")["split"], results[1][1]
    )
    with pytest.raises(offloadd.ConfigError, match="2 model-parallel ranks, not 1"):
        offloadd.AdamW(parameters((3,))).load(tmp_path)
