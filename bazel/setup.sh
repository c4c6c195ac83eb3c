# Sourced by ./run. Each need_* function installs something if it is missing, as a stage.
# All but the system packages goes into $CACHE.

CACHE=${OFFLOADD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/offloadd}
PYTHON=${PYTHON:-python3}
TOOLKIT=${CUDA_HOME:-/usr/local/cuda}

install_packages() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  # One unreachable third-party source must not stop the install.
  "${sudo[@]}" apt-get -q update || true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q install -y --no-install-recommends "$@"
}

need_packages() {
  local missing=() installed package
  command -v dpkg-query >/dev/null || die "this script needs Debian or Ubuntu, to install: $*"
  installed=$(dpkg-query -Wf ' ${Package}=${db:Status-Status}' "$@" 2>/dev/null) || true
  for package; do
    [[ $installed == *" $package=installed"* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || command -v sudo >/dev/null || planning ||
    die "as root, run: apt-get install ${missing[*]}"
  stage "Installing system packages: ${missing[*]}" install_packages "${missing[@]}"
}

# Prints the distribution's apt sources as deb-src lines.
source_lines() {
  apt-get indextargets --format '$(ORIGIN) $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
    awk '$1 == "Debian" || $1 == "Ubuntu" { print "deb-src", $2, $3, $4 }' | sort -u
}

# fetch_sources DIR PACKAGE...: unpacks the distribution's sources there.
fetch_sources() {
  local work=$1
  mkdir -p "$work"/{lists/partial,cache,parts}
  source_lines >"$work/sources.list"
  [[ -s $work/sources.list ]] || die "apt has no package lists: run apt-get update"
  local keys=(/usr/share/keyrings/{debian,ubuntu}-archive-keyring.gpg) key
  for key in "${keys[@]}"; do
    [[ -f $key ]] && sed -i "s|^deb-src \([^[]\)|deb-src [signed-by=$key] \1|" "$work/sources.list"
  done
  # Private lists leave the machine's apt configuration alone.
  local apt=(apt-get -qq -o Dir::Etc::SourceParts="$work/parts" -o Dir::Cache="$work/cache"
    -o Dir::Etc::SourceList="$work/sources.list" -o Dir::State::Lists="$work/lists"
    -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update >&2
  (cd "$work" && "${apt[@]}" source "${@:2}" >/dev/null)
}

make_pic_archive() {
  local work
  mkdir -p "$CACHE"
  work=$(mktemp -d "$CACHE/picdeps.XXXXXX")
  fetch_sources "$work" protobuf abseil re2
  make -s -C "$work" -j"$(nproc)" -f "$PWD/bazel/picdeps.mk" PIC_FLAGS="${PIC_FLAGS:-}"
  mv "$work/libpicdeps.a" "$PIC_ARCHIVE"
  rm -rf "$work"
}

# PIC_FLAGS, if set, are more flags for the compiler, and give an archive of their own.
need_pic_archive() {
  local versions
  versions=$(dpkg-query -W libprotobuf-dev libabsl-dev libre2-dev 2>/dev/null |
    cat - bazel/picdeps.mk <(echo "${PIC_FLAGS:-}") | cksum) || true
  PIC_ARCHIVE=$CACHE/libpicdeps-${versions%% *}.a
  [[ -f $PIC_ARCHIVE ]] || stage "Compiling protobuf, Abseil and re2 for static linking" make_pic_archive
}

conda_install() {
  local tool
  for tool in micromamba mamba conda; do
    command -v $tool >/dev/null || continue
    $tool create -y -q -p "$1" --override-channels -c conda-forge "$2"
    return
  done
  tool=$1.installer # Its own, since two installs may run at once.
  need_venv "$tool" && env -u PYTHONPATH "$tool/bin/pip" install -q 'py-rattler~=0.30' &&
    "$tool/bin/python" bazel/conda_install.py "$1" "$2" && rm -r "$tool"
}

# need_conda PROGRAM SPEC: puts SPEC from conda-forge into $CACHE/PROGRAM.
need_conda() {
  [[ -x $CACHE/$1/bin/$1 ]] && return
  stage "Installing $2 from conda-forge" conda_install "$CACHE/$1" "$2" && return
  rm -rf "${CACHE:?}/$1" # Or a part of it would pass for the whole.
  return 1
}

has_gpu() { [[ -e /dev/nvidiactl || -e /dev/dxg ]]; }

# Sets CUDA to the toolkit's folder, or to nothing. It takes CUDA 12, whose code runs on drivers
# from 525 and GPUs from the V100 on. That of CUDA 13 needs driver 580 and a later GPU.
need_cuda() {
  local wanted=${OFFLOADD_CUDA:-0}
  [[ -n ${OFFLOADD_CUDA:-} ]] || { ! has_gpu && [[ ! -x $TOOLKIT/bin/nvcc ]]; } || wanted=1
  if [[ $wanted == 0 ]]; then
    CUDA=
  elif [[ $wanted != 1 ]]; then
    [[ $wanted == /* && -x $wanted/bin/nvcc ]] ||
      die "OFFLOADD_CUDA must be 0, 1 or the full path of a folder with bin/nvcc, not '$wanted'"
    CUDA=$wanted
  elif [[ $("$TOOLKIT/bin/nvcc" --version 2>/dev/null) == *"release 12."* ]]; then
    CUDA=$TOOLKIT
  else
    CUDA=$CACHE/nvcc
    need_conda nvcc cuda-nvcc-impl=12.9 ||
      die "CUDA 12 could not be installed: set OFFLOADD_CUDA to a toolkit's folder, or to 0 for no GPU"
  fi
}

# need_build_packages [MORE]...
need_build_packages() {
  local venv=()
  "$PYTHON" -c 'import ensurepip' 2>/dev/null || venv=(python3-venv)
  need_packages g++ make pkgconf dpkg-dev libgrpc++-dev libgrpc-dev protobuf-compiler \
    protobuf-compiler-grpc libprotobuf-dev libabsl-dev libtbb-dev libhwy-dev libgtest-dev \
    libgmock-dev nlohmann-json3-dev libc-ares-dev libre2-dev libssl-dev zlib1g-dev \
    libcli11-dev liburing-dev libxxhash-dev prometheus-cpp-dev "${venv[@]}" "$@"
}

# Sets BAZEL (the command) and BAZEL_FLAGS. Bazel 8 and later cannot build without downloads.
# It needs the system packages. The sandbox hides /tmp, where the cache may be, so it is told of that.
need_bazel() {
  need_pic_archive
  need_cuda
  BAZEL_FLAGS=(--repo_env=OFFLOADD_PIC_DEPS="$PIC_ARCHIVE" --repo_env=CC=/usr/bin/gcc
    --repo_env=OFFLOADD_CUDA_HOME="$CUDA" --repo_env=NCCL_HOME="${NCCL_HOME:-$TOOLKIT}")
  if [[ $(timeout 20 bazel --version 2>/dev/null) == "bazel 7."* ]]; then
    BAZEL=(bazel)
    BAZEL_FLAGS+=(--noenable_bzlmod)
    [[ $CACHE != /tmp/* ]] || BAZEL_FLAGS+=(--sandbox_add_mount_pair="$CACHE")
  elif { [[ -x $CACHE/bazel/bin/bazel ]] || ! dpkg -s bazel-bootstrap &>/dev/null; } &&
    need_conda bazel bazel=7.7.1; then
    # Not conda's bin/bazel, which splits arguments at spaces.
    BAZEL=("$CACHE/bazel/bin/bazel-real" --server_javabase="$CACHE/bazel/lib/jvm"
      --install_base="$(echo "$CACHE"/bazel/share/bazel/install/*/)")
    BAZEL_FLAGS+=(--noenable_bzlmod)
    [[ $CACHE != /tmp/* ]] || BAZEL_FLAGS+=(--sandbox_add_mount_pair="$CACHE")
  else
    need_packages bazel-bootstrap default-jdk-headless
    BAZEL=(/usr/bin/bazel)
    # This build's sandbox prints a trace of every action.
    BAZEL_FLAGS+=(--host_javabase=@local_jdk//:jdk --spawn_strategy=local)
  fi
  BAZEL+=(--max_idle_secs=900)
}

need_venv() { [[ -x $1/bin/pip ]] || env -u PYTHONPATH "$PYTHON" -m venv "$1"; }

# From 2.11 on, PyPI's torch is for CUDA 13, and would not use such a GPU.
gpu_needs_cuda_12() {
  nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null |
    awk -F', ' '/^[0-9]/ && ($1 + 0 < 580 || $2 + 0 < 7.5) { old = 1 } END { exit !old }'
}

# Sets VENV; TORCH, which is what to install; and TORCH_HOME, if $PYTHON has a torch to borrow.
choose_venv() {
  local version=${OFFLOADD_TORCH:-}
  [[ $version =~ ^([0-9]+[.][0-9]+)?$ ]] || die "OFFLOADD_TORCH must be like 2.6, not '$version'"
  VENV=$CACHE/venv TORCH=torch TORCH_HOME=
  [[ -n $version ]] || TORCH_HOME=$("$PYTHON" -c 'import importlib.util as u, os.path as p
s = u.find_spec("torch")
print(p.dirname(p.dirname(s.origin)) if s else "")' 2>/dev/null) || true
  if [[ -n $TORCH_HOME ]]; then
    VENV+=-$(cksum <<<"$TORCH_HOME" | cut -d' ' -f1)
  elif [[ -n $version ]] || { gpu_needs_cuda_12 && version=2.10; }; then
    VENV+=-torch-$version TORCH="torch==$version.*"
  fi
}

# uv installs torch in a fraction of pip's time. It reads none of pip's settings, so this fails
# where they name an index.
uv_install() {
  [[ $("$VENV/bin/pip" config list) != *index* ]] || return 1
  [[ -x $VENV/bin/uv ]] || "$VENV/bin/pip" install -q uv || return 1
  "$VENV/bin/uv" pip install --no-cache --python "$VENV/bin/python" "$@"
}

install_python() {
  unset PYTHONPATH
  export DS_ACCELERATOR=cpu # For DeepSpeed's set-up.
  need_venv "$VENV"
  [[ -z $TORCH_HOME ]] ||
    echo "$TORCH_HOME" >"$("$VENV/bin/python" -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
  # uv would not see a borrowed torch, and would install another.
  [[ -z $TORCH_HOME ]] && uv_install "$TORCH" "$@" || "$VENV/bin/pip" install --no-compile "$TORCH" "$@"
}

# need_python PACKAGE...: those and torch, in $VENV.
need_python() {
  local stamp
  [[ -v VENV ]] || choose_venv
  stamp=$VENV/installed-$(cksum <<<"$*" | cut -d' ' -f1)
  [[ -f $stamp ]] && return
  stage "Installing Python packages: $TORCH $*" install_python "$@"
  planning || touch "$stamp"
}

install_beside() {
  local site='import site; print(site.getsitepackages()[0])'
  unset PYTHONPATH
  need_venv "$1"
  "$VENV/bin/python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' |
    grep site-packages >"$("$1/bin/python" -c "$site")/borrowed.pth"
  "$1/bin/pip" install --no-compile "${@:2}" && touch "$1/installed"
}

# need_python_beside NAME PACKAGE...: for packages that need other versions than $VENV has. They go
# into $CACHE/NAME, which borrows all else from $VENV.
need_python_beside() {
  [[ -f $CACHE/$1/installed ]] || stage "Installing ${*:2}" install_beside "$CACHE/$1" "${@:2}"
}
