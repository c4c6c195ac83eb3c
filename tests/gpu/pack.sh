#!/usr/bin/env bash
# pack.sh FOLDER: gathers what check.sh needs on a machine with only the driver, Python and torch.
set -euo pipefail
out=$1
[[ -x bazel-bin/tests/gpu/gpu_test ]] || { echo "packing needs the CUDA toolkit and NCCL's header" >&2; exit 1; }
rm -rf "$out"
mkdir -p "$out"/{bin,site}
install -s bazel-bin/{tests/gpu/gpu_test,tests/bench/{overlap_cuda,update},examples/train_cuda} "$out/bin"
cp -r client/python/offloadd "$out/site"
cp -r tests/python "$out/tests"
cp tests/gpu/{check.sh,train_step.py} "$out"
"$PYTHON" -m pip install -q --no-compile --target "$out/site" pytest
find "$out" -name __pycache__ -prune -exec rm -r {} +
size=$(du -sm --apparent-size "$out" | cut -f1)
echo "$out has $size MiB. Copy it to the GPU machine and run its check.sh."
((size < 60))
