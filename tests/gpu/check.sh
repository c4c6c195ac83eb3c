#!/usr/bin/env bash
# check.sh [PART]...: installs the pack's wheel beside this script, and runs those parts, or all.
# They are listed with the most valuable first. Each is stopped, and fails, after 9 minutes.
#
#   cpp      offloadctl doctor, the seeded scenario with NCCL, and the CUDA example
#   python   the tests that are marked cuda
#   engine1  half of the tests that are marked ranks_device: initialize, Trainer and FSDP2
#   engine2  the other half
#   bench    the update, a transformer's step, and how busy the GPU is by the tokens in a step
set -uo pipefail
cd "$(dirname "$0")" || exit
parts=(cpp python engine1 engine2 bench)
(($#)) || set -- "${parts[@]}"
for part; do
  [[ " ${parts[*]} " == *" $part "* ]] || { echo "there is no part '$part', only: ${parts[*]}" >&2; exit 2; }
done

python=${PYTHON:-python3}
[[ -d site/offloadd ]] ||
  "$python" -m pip install -q --no-index --no-deps --no-cache-dir --target site wheels/*.whl || exit
export PYTHONPATH=$PWD/site PYTHONUNBUFFERED=1 NCCL_SOCKET_IFNAME=lo

# The C++ programs borrow the NCCL that came with torch.
found=$("$python" -c 'import torch
folders = {l.split()[-1].rpartition("/")[0] for l in open("/proc/self/maps") if "libnccl.so" in l}
print(torch.cuda.device_count(), torch.__version__, ":".join(folders))') || exit
read -r gpus version nccl <<<"$found"
echo "torch $version sees $gpus GPUs"
native=(env "LD_LIBRARY_PATH=$PWD/site/offloadd/_native${nccl:+:$nccl}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")
pytest=("$python" -m pytest -q --tb=short --durations=5 -p no:cacheprovider --continue-on-collection-errors)
cores=$(nproc)
parallel=(-n $((cores < 8 ? 0 : 4)) --dist=worksteal)
large=tensors=32x16777216
failed=()
skipped=0

try() {
  echo "== $*"
  # SIGINT makes pytest print what it has found so far.
  ((SECONDS < deadline)) && timeout -s INT -k 15 $((deadline - SECONDS)) "$@" && return
  ((SECONDS < deadline)) || echo "this part's time is up"
  failed+=("$*")
}

on_gpu() {
  if ((gpus)); then try "$@"; else echo "== needs a GPU: $*"; skipped=$((skipped + 1)); fi
}

for part; do
  deadline=$((SECONDS + 540))
  case $part in
    cpp)
      try "$python" site/bin/offloadctl doctor
      on_gpu "${native[@]}" bin/gpu_test
      for ranks in 1 2; do on_gpu "${native[@]}" bin/train_cuda $ranks; done
      ;;
    python)
      on_gpu "${pytest[@]}" -m 'cuda and whole_gpu'
      on_gpu "${pytest[@]}" "${parallel[@]}" -m 'cuda and not whole_gpu'
      ;;
    engine?) try "${pytest[@]}" "${parallel[@]}" -m 'ranks_device and not cuda' --half="${part#engine}" ;;
    bench)
      on_gpu "$python" train_step.py
      on_gpu "$python" busy_grid.py
      try "${native[@]}" bin/update $large
      ;;
  esac
done
for command in "${failed[@]}"; do echo "FAILED: $command"; done
((skipped == 0)) || echo "$skipped commands did not run, because there is no GPU"
((${#failed[@]} == 0))
