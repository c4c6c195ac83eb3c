#!/usr/bin/env bash
# pack.sh NAME: puts into NAME.tar.gz all that check.sh needs beside the driver, Python, torch and
# transformers. The folders are the checkout's, but the product is only the wheel.
set -euo pipefail
out=$1
rm -rf "$out"
mkdir -p "$out"/{bin,wheels}
install -s bazel-bin/{tests/gpu/gpu_test,tests/bench/update,examples/train_cuda} "$out/bin"
git ls-files --cached --others --exclude-standard tests/python tests/sim/'*.py' examples deploy proto/'*.proto' \
  client/include/'*.h' docs/'*.md' README.md pyproject.toml | xargs cp --parents -t "$out"
cp tests/gpu/{check.sh,train_step.py,busy_grid.py} "$out"
cp build/dist/*.whl "$out/wheels"
"$PYTHON" -m pip download -q --only-binary=:all: -d "$out/wheels" hjson pytest pytest-timeout pytest-xdist
tar -C "$(dirname "$out")" -czf "$out.tar.gz" "$(basename "$out")"
rm -r "$out"
size=$(du -m "$out.tar.gz" | cut -f1)
((size < 60)) || { echo "$out.tar.gz has $size MiB, and the limit is 60" >&2; exit 1; }
echo "$out.tar.gz has $size MiB. Unpack it on the GPU machine and run its check.sh."
