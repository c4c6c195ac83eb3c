# Sourced by ./run. Each need_* function installs something if it is missing.
# All but the system packages goes into $CACHE.

CACHE=${OFFLOADD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/offloadd}
VENV=$CACHE/venv
PYTHON=${PYTHON:-python3}

say() { printf '== %s\n' "$*" >&2; }
die() { printf 'run: %s\n' "$*" >&2; exit 1; }

need_packages() {
  local missing=() package sudo=()
  command -v dpkg-query >/dev/null || die "this script needs Debian or Ubuntu, to install: $*"
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID)); then
    command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  say "Installing ${missing[*]}"
  # One unreachable third-party source must not stop the install.
  "${sudo[@]}" apt-get -qq update >&2 || true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq install -y --no-install-recommends "${missing[@]}" >/dev/null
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

need_pic_archive() {
  local versions work
  versions=$(dpkg-query -W libprotobuf-dev libabsl-dev libre2-dev | cat - bazel/picdeps.mk | cksum)
  PIC_ARCHIVE=$CACHE/libpicdeps-${versions%% *}.a
  [[ -f $PIC_ARCHIVE ]] && return
  say "Compiling protobuf, Abseil and re2 for static linking (once; about 3 core-minutes)"
  mkdir -p "$CACHE"
  work=$(mktemp -d "$CACHE/picdeps.XXXXXX")
  fetch_sources "$work" protobuf abseil re2
  make -s -C "$work" -j"$(nproc)" -f "$PWD/bazel/picdeps.mk" >&2
  mv "$work/libpicdeps.a" "$PIC_ARCHIVE"
  rm -rf "$work"
}

# conda_install NAME SPEC: puts SPEC into $CACHE/NAME. Fails where there is no conda tool.
conda_install() {
  local tool
  [[ -x $CACHE/$1/bin/$1 ]] && return
  for tool in micromamba mamba conda; do
    command -v $tool >/dev/null || continue
    say "Installing $2 from conda-forge"
    $tool create -y -q -p "$CACHE/$1" --override-channels -c conda-forge "$2" >&2 && return
  done
  return 1
}

# A machine with an NVIDIA driver but no toolkit gets the compiler from NVIDIA's wheels.
need_cuda() {
  local home=$CACHE/cuda
  [[ -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]] && return
  [[ ${OFFLOADD_CUDA:-$([[ -e /dev/nvidiactl || -e /dev/dxg ]] && echo 1)} == 1 ]] || return 0
  if [[ ! -e $home/nvidia/cu13/lib64 ]]; then
    say "Installing the CUDA 13.0 compiler into $home"
    need_venv "$home/venv"
    env -u PYTHONPATH "$home/venv/bin/pip" install -q --upgrade --target "$home" \
      nvidia-{cuda-nvcc,cuda-runtime,cuda-crt,cuda-cccl,nvvm}'==13.0.*' >&2
    ln -s lib "$home/nvidia/cu13/lib64"
  fi
  export CUDA_HOME=$home/nvidia/cu13
}

need_bazel_packages() {
  need_packages g++ make pkgconf dpkg-dev libgrpc++-dev libgrpc-dev protobuf-compiler \
    protobuf-compiler-grpc libprotobuf-dev libabsl-dev libtbb-dev libhwy-dev libgtest-dev \
    libgmock-dev nlohmann-json3-dev libc-ares-dev libre2-dev libssl-dev zlib1g-dev \
    liburing-dev libxxhash-dev prometheus-cpp-dev
}

# Sets BAZEL (the command) and BAZEL_FLAGS. Bazel 8 and later cannot build without downloads.
need_bazel() {
  need_bazel_packages
  need_pic_archive
  need_cuda
  BAZEL_FLAGS=(--repo_env=OFFLOADD_PIC_DEPS="$PIC_ARCHIVE" --repo_env=CC=/usr/bin/gcc)
  if [[ $(timeout 20 bazel --version 2>/dev/null) == "bazel 7."* ]]; then
    BAZEL=(bazel)
    BAZEL_FLAGS+=(--noenable_bzlmod)
  elif conda_install bazel bazel=7.7.1; then
    # Not conda's bin/bazel, which splits arguments at spaces.
    BAZEL=("$CACHE/bazel/bin/bazel-real" --server_javabase="$CACHE/bazel/lib/jvm"
      --install_base="$(echo "$CACHE"/bazel/share/bazel/install/*/)")
    BAZEL_FLAGS+=(--noenable_bzlmod)
  else
    need_packages bazel-bootstrap default-jdk-headless
    BAZEL=(/usr/bin/bazel)
    # This build's sandbox prints a trace of every action.
    BAZEL_FLAGS+=(--host_javabase=@local_jdk//:jdk --spawn_strategy=local)
  fi
  BAZEL+=(--max_idle_secs=900)
}

need_venv() {
  [[ -x $1/bin/pip ]] && return
  "$PYTHON" -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
  env -u PYTHONPATH "$PYTHON" -m venv "$1"
}

# uv installs torch in a fraction of pip's time. It reads none of pip's settings, so this fails
# where they name an index.
uv_install() {
  [[ $("$VENV/bin/pip" config list) != *index* ]] || return 1
  [[ -x $VENV/bin/uv ]] || "$VENV/bin/pip" install -q uv || return 1
  "$VENV/bin/uv" pip install -q --no-cache --python "$VENV/bin/python" "$@"
}

# need_python PACKAGE...: a virtual environment that sees the torch of $PYTHON, if it has one.
need_python() {
  local torch_home stamp
  torch_home=$("$PYTHON" -c 'import importlib.util as u, os.path as p
s = u.find_spec("torch")
print(p.dirname(p.dirname(s.origin)) if s else "")' 2>/dev/null) || true
  [[ -z $torch_home ]] || VENV=$CACHE/venv-$(cksum <<<"$torch_home" | cut -d' ' -f1)
  need_venv "$VENV"
  [[ -z $torch_home ]] ||
    echo "$torch_home" >"$("$VENV/bin/python" -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
  stamp=$VENV/installed-$(cksum <<<"$*" | cut -d' ' -f1)
  [[ -f $stamp ]] && return
  say "Installing $* into $VENV"
  # uv would not see a borrowed torch, and would install another.
  { [[ -z $torch_home ]] && uv_install "$@" || "$VENV/bin/pip" install -q --no-compile "$@"; } >&2
  touch "$stamp"
}
