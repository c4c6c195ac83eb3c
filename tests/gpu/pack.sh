#!/usr/bin/env bash
# pack.sh NAME: puts into NAME.tar.gz all that check.sh needs beside the driver, Python and torch.
set -euo pipefail
out=$1
[[ -x bazel-bin/tests/gpu/gpu_test ]] || { echo "packing needs the CUDA toolkit and NCCL's header" >&2; exit 1; }
rm -rf "$out"
mkdir -p "$out"/{bin,site}
install -s bazel-bin/{tests/gpu/gpu_test,tests/bench/{stall_cuda,update},examples/train_cuda} "$out/bin"
cp -r client/python/offloadd "$out/site"
cp -r tests/python "$out/tests"
cp tests/gpu/{check.sh,train_step.py} "$out"
"$PYTHON" -m pip install -q --no-compile --target "$out/site" pytest hjson safetensors
find "$out" -name __pycache__ -prune -exec rm -r {} +
tar -C "$(dirname "$out")" -czf "$out.tar.gz" "$(basename "$out")"
rm -r "$out"
size=$(du -m "$out.tar.gz" | cut -f1)
echo "$out.tar.gz has $size MiB. Unpack it on the GPU machine and run its check.sh."
((size < 60))
