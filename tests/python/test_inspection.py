"""The public gRPC service, through a client generated from its .proto file, and through grpcurl."""

import json
import re
import shutil
import subprocess
import sys
import threading

import grpc
import numpy
import offloadd
import pytest
import torch
import torch.distributed as dist
from daemons import ROOT, Daemon, fetch, make_certificate, output_of, wait_until
from forked import Ranks
from reference import STATES

TOKEN = [("authorization", "Bearer the-read-only-token")]
MANUAL = (ROOT / "docs/monitoring.md").read_text()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("client")
    plugin = "--plugin=protoc-gen-grpc=/usr/bin/grpc_python_plugin"
    outputs = (f"--python_out={made}", f"--grpc_out={made}")
    output_of("/usr/bin/protoc", f"-I{ROOT}/proto", plugin, *outputs, "offloadd.proto")
    (made / "token").write_text("the-token-for-training")
    (made / "read-token").write_text("the-read-only-token")
    make_certificate(made)
    sys.path.append(str(made))
    return made


@pytest.fixture(scope="module")
def served(folder):
    files = {
        "tls-cert": "cert.pem",
        "tls-key": "key.pem",
        "token-file": "token",
        "read-token-file": "read-token",
        "nvme-dir": "nvme",
    }
    flags = [f"--{flag}={folder / name}" for flag, name in files.items()]
    with Daemon("--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", *flags) as daemon:
        yield daemon


@pytest.fixture
def call(folder, served):
    """Calls a method on the only job."""
    import offloadd_pb2
    import offloadd_pb2_grpc

    tls = grpc.ssl_channel_credentials((folder / "cert.pem").read_bytes())
    with grpc.secure_channel(served.tcp, tls, [("grpc.enable_http_proxy", 0)]) as channel:

        def method(name, **fields):
            (job,) = served.ask("jobs")["jobs"]
            request = getattr(offloadd_pb2, f"{name}Request")(id=job["id"], **fields)
            stub = offloadd_pb2_grpc.OffloaddStub(channel)
            return getattr(stub, name)(request, metadata=TOKEN, timeout=60)

        yield method


@pytest.fixture
def start(served):
    made = []

    def optimizer(dtype=torch.float32, kind=offloadd.AdamW, **options):
        shapes = {"layer.weight": (300, 1000), "layer.bias": (300,), "head[0]": (7,)}
        params = {n: torch.nn.Parameter(torch.randn(s).to(dtype)) for n, s in shapes.items()}
        made.append(kind(params.items(), lr=0.01, address=served.address, **options))
        return params, made[-1]

    yield optimizer
    for each in made:
        each.close()


def step(params, optimizer):
    for param in params.values():
        param.grad = torch.randn_like(param)
    optimizer.step()


def values_of(pieces, state):
    return torch.tensor(numpy.concatenate([p.values for p in pieces if p.state == state])).float()


@pytest.mark.parametrize(("kind", "storage"), [(offloadd.AdamW, "ram"), (offloadd.Lion, "nvme")])
def test_norms_counts_and_histograms_are_torchs(call, start, kind, storage):
    params, optimizer = start(torch.bfloat16, kind, storage=storage, loss_scale=8, max_grad_norm=1)
    assert not call("InspectJob").tensors[0].HasField("gradient_norm")
    step(params, optimizer)
    before = {name: optimizer.read(param, "master") for name, param in params.items()}
    step(params, optimizer)
    answer = call("InspectJob", patterns=["layer.*", "head[0]"], histograms=True)
    assert (answer.step, answer.job.loss_scale, answer.job.groups[0].lr) == (2, 8, 0.01)
    assert [tensor.name for tensor in answer.tensors] == list(params)
    for tensor, (name, param) in zip(answer.tensors, params.items(), strict=True):
        moved = optimizer.read(param, "master").double() - before[name]
        assert tensor.update_norm == pytest.approx(moved.norm().item(), rel=1e-4)
        assert tensor.gradient_norm == pytest.approx(param.grad.double().norm().item() / 8)
        assert len(tensor.histograms) == 2 + (kind is offloadd.AdamW)
        for histogram in tensor.histograms:
            values = optimizer.read(param, histogram.state).double()
            assert getattr(tensor.norms, histogram.state) == pytest.approx(values.norm().item())
            exponents = values[values != 0].frexp().exponent - 1 - histogram.first_exponent
            assert list(histogram.counts) == exponents.bincount().tolist()
            assert histogram.zeros == (values == 0).sum()
    state = optimizer.state_dict()
    state["state"][1]["exp_avg"][:5] = torch.nan
    optimizer.load_state_dict(state)
    assert call("InspectJob", tensor="layer.bias").tensors[0].non_finite.exp_avg == 5


@pytest.mark.parametrize("passes", [1, 2])
def test_events_follow_the_steps_and_a_skip_names_its_tensors(call, start, served, passes):
    params, optimizer = start(torch.float16)
    wrapped = offloadd.DataParallel(torch.nn.ParameterList(params.values()), optimizer)
    events = call("WatchSteps")
    events.initial_metadata()
    for bad in (0, 3, 0):
        for _ in range(passes):
            grads = [torch.ones_like(param) for param in params.values()]
            grads[0].view(-1)[torch.tensor([0, 200_000, -1])[:bad]] = torch.inf
            torch.autograd.backward(list(wrapped.parameters()), grads)
        optimizer.step()
        assert [t.non_finite_gradients for t in call("InspectJob").tensors] == [bad, 0, 0]
    assert "after 1 was skipped: 'layer.weight' overflowed" in served.ctl("inspect").stdout
    assert "not finite in 'layer.weight'" in served.log
    optimizer.close()
    found = [(e.step, e.skipped, list(e.overflowed), e.update_bytes) for e in events]
    moved = 300_307 * (26 + 2 * passes)
    assert found == [(1, False, [], moved), (1, True, ["layer.weight"], 0), (2, False, [], moved)]


def test_slices_equal_read_while_the_job_trains(call, start, served, folder):
    params, optimizer = start()
    weight, states, stop = params["layer.weight"], {}, threading.Event()

    def train():
        while True:
            number = optimizer.last_step.number
            states[number] = {
                s: optimizer.read(weight, s).flatten()[130_000:133_000] for s in STATES
            }
            if stop.is_set():
                return
            step(params, optimizer)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        part = {"tensor": "layer.weight", "offset": 130_000, "count": 3000}
        reads = [list(call("ReadState", **part)) for _ in range(20)]
        if shutil.which("grpcurl"):
            request = json.dumps({"id": served.ask("jobs")["jobs"][0]["id"], **part})
            command = re.search(r"^grpcurl .*", MANUAL.replace("\\\n", ""), re.M)[0]
            command = re.sub(r"'\{.*\}'", f"'{request}'", command).replace("node2:7800", served.tcp)
            printed = output_of("sh", "-c", command, cwd=folder)
            from google.protobuf.json_format import Parse

            texts = re.findall(r"^\{.*?^\}", printed, re.S | re.M)
            reads.append([Parse(text, type(reads[0][0])()) for text in texts])
    finally:
        stop.set()
        trainer.join()
    assert len({pieces[0].step for pieces in reads}) > 1
    for pieces in reads:
        assert [piece.offset for piece in pieces] == [130_000, 131_072] * 3
        assert all(torch.equal(values_of(pieces, s), states[pieces[0].step][s]) for s in STATES)


def count_up(rank, address, stop):
    """After step n, every value of the master is n."""
    param = torch.nn.Parameter(torch.zeros(600_000))
    optimizer = offloadd.SGD([("w", param)], 1, process_group=dist.group.WORLD, address=address)
    param.grad = -torch.ones_like(param)
    over = torch.zeros(1)
    while not over:
        optimizer.step()
        dist.all_reduce(over.fill_(stop.exists()))
    optimizer.close()


def test_an_answer_is_of_one_step_on_all_ranks(call, served, tmp_path):
    ranks = Ranks(2, count_up, served.address, tmp_path / "stop")
    try:
        wait_until(
            lambda: any(job["shards"][-1]["steps"] for job in served.ask("jobs")["jobs"]), 60
        )
        for _ in range(30):
            pieces = list(call("ReadState", tensor="w", states=["master"]))
            assert torch.equal(
                values_of(pieces, "master"), torch.full([600_000], 1.0 * pieces[0].step)
            )
            answer = call("InspectJob", patterns=["*"])
            assert answer.tensors[0].norms.master == pytest.approx(answer.step * 600_000**0.5)
            assert answer.tensors[0].gradient_norm == pytest.approx(600_000**0.5)
    finally:
        (tmp_path / "stop").touch()
    assert ranks.results() == [None, None]


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        ("ReadState", {"tensor": "nothing"}, "no tensor 'nothing'"),
        ("ReadState", {"tensor": "head[0]", "offset": 5, "count": 3}, "outside the 7 elements"),
        ("ReadState", {"tensor": "head[0]", "offset": 1, "count": 2**63 - 1}, "outside"),
        ("ReadState", {"tensor": "head[0]", "offset": -1}, "outside"),
        ("ReadState", {"tensor": "head[0]", "states": ["grad"]}, "master, exp_avg and"),
        ("ReadState", {"tensor": "head[0]", "model_parallel_rank": 1}, "not on this daemon"),
        ("InspectJob", {"patterns": ["x*", "y*"]}, r"no tensor 'x\*'"),
        ("InspectJob", {"patterns": ["*"] * 17}, "16 patterns"),
        ("DropJob", {}, "only for inspection"),
    ],
)
def test_bad_requests_are_named(call, start, method, fields, message):
    start()
    with pytest.raises(grpc.RpcError, match=message):
        list(call(method, **fields))


def test_a_reader_that_takes_nothing_holds_up_no_step(call, start):
    params, optimizer = start()
    stalled = [call("ReadState", tensor="layer.weight") for _ in range(6)]
    for stream in stalled:
        next(stream)
    step(params, optimizer)
    assert {piece.step for piece in stalled[0]} == {0}


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="there is no grpcurl")
def test_health_needs_no_token_and_reflection_does(served, folder):
    grpcurl = ("grpcurl", "-cacert", folder / "cert.pem")
    refused = subprocess.run([*grpcurl, served.tcp, "list"], capture_output=True, text=True)
    assert "token is missing" in refused.stderr
    described = ("-import-path", ROOT / "proto", "-proto", "health.proto")
    assert '"SERVING"' in output_of(*grpcurl, *described, served.tcp, "grpc.health.v1.Health/Check")
    local = ("grpcurl", "-plaintext", f"unix://{served.socket}")
    assert '"SERVING"' in output_of(*local, "grpc.health.v1.Health/Check")


def test_a_load_leaves_no_figure_of_the_steps_that_it_undid(start, served, tmp_path):
    params, optimizer = start(job="undone")
    step(params, optimizer)
    optimizer.save(tmp_path)
    param = next(iter(params.values()))
    param.grad = torch.full_like(param, torch.nan)
    optimizer.step()
    assert "was skipped" in served.ctl("inspect", "undone").stdout
    optimizer.load(tmp_path)
    (shard,) = served.ask("inspect", "undone")["job"]["shards"]
    assert (shard["grad_norm"], shard["last_skipped"]) == (None, None)
    assert "offloadd_grad_norm" not in fetch(served.metrics + "/metrics")
    step(params, optimizer)
    (shard,) = served.ask("inspect", "undone")["job"]["shards"]
    assert shard["grad_norm"] == pytest.approx(optimizer.last_step.grad_norm)


def test_metrics_follow_a_job_and_are_those_of_the_manual_and_the_dashboard(start, served):
    params, optimizer = start(job='a"\\\n} 1')
    step(params, optimizer)
    text = fetch(served.metrics + "/metrics")
    assert re.search(r'^offloadd_steps_total\{.*job_name="a\\"\\\\\\\\x0a\} 1".*\} 1$', text, re.M)
    names = set(re.findall(r"^# TYPE offloadd_(\w+)", text, re.M))
    assert names == set(
        re.findall(
            r"`(\w+)`", "".join(re.findall(r"^\| `.*?\|", MANUAL.split("## Metrics")[1], re.M))
        )
    )
    assert set(re.findall(r"offloadd_(\w+)", (ROOT / "deploy/grafana.json").read_text())) <= names
    optimizer.close()
    assert "job_id" not in fetch(served.metrics + "/metrics")
