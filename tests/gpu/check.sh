#!/usr/bin/env bash
# check.sh [cpp] [python] [ranks] [engine] [bench]: runs those parts of a GPU pack, or all of them.
set -uo pipefail
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3}
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "skipped: torch sees no GPU"
  exit 0
fi
# The C++ programs borrow the NCCL that came with torch.
nccl=$("$python" -c 'import torch; print(*{l.split()[-1].rpartition("/")[0] for l in open("/proc/self/maps") if "libnccl.so" in l})')
export PYTHONPATH=$PWD/site PYTHONUNBUFFERED=1 NCCL_SOCKET_IFNAME=lo
export LD_LIBRARY_PATH=$PWD/site/offloadd/_native:$nccl${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

large=tensors=32x16777216
failed=0
try() {
  echo "== $*"
  "$@" || { echo "FAILED: $*"; failed=1; }
}
pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider -k cuda)
(($#)) || set -- cpp python ranks engine bench
for part; do
  case $part in
    cpp) try bin/gpu_test; try bin/train_cuda 1; try bin/train_cuda 2 ;;
    python) try "${pytest[@]}" tests --ignore=tests/test_{ranks,install,engine,sharded,trainer,five_failures,recipes,deepspeed,ctl,inspection,operating,manual}.py ;;
    ranks) try "${pytest[@]}" tests/test_ranks.py ;;
    # These choose their own device, and need transformers, accelerate, peft and tensorboard.
    engine) try "${pytest[@]:0:7}" tests/test_{engine,sharded,trainer,five_failures}.py ;;
    bench) try bin/update $large; try bin/stall_cuda $large threads=$(($(nproc) - 2)); try "$python" train_step.py ;;
    *) echo "unknown part: $part" >&2; exit 2 ;;
  esac
done
exit $failed
