# Sourced by ./run. The package_* functions write into build/dist, from what `build` has made.

NATIVE=client/python/offloadd/_native
DIST=build/dist
VERSION=$(sed -n 's/.*kVersion\[\] = "\(.*\)".*/\1/p' proto/limits.h)

# Prints the licences of all that is linked in or carried along.
third_party_licenses() {
  local package files=()
  for package in libabsl-dev libc-ares-dev libcivetweb1 libcli11-dev libgrpc-dev libhwy-dev \
    libprotobuf-dev libre2-dev libssl-dev libtbb-dev liburing-dev libxxhash-dev nlohmann-json3-dev \
    prometheus-cpp-dev zlib1g-dev; do
    files+=("/usr/share/doc/$package/copyright")
  done
  mapfile -t -O ${#files[@]} files < <(
    grep -ohE '/usr/share/common-licenses/(Apache-2.0|BSD|MPL-2.0)' "${files[@]}" | sort -u)
  tail -v -n +1 "${files[@]}" || return
  if grep -q cudaLaunchKernel $NATIVE/liboffload.so; then
    printf '\n==> CUDA runtime <==\nliboffload.so contains the static CUDA runtime, copyright NVIDIA '
    printf 'Corporation,\nwhich is distributed under the CUDA Toolkit End User License Agreement.\n'
  fi
}

# stage_prefix DIR: the programs, the library and their files, laid out as in /usr.
stage_prefix() {
  need_packages help2man
  local to=$1 file
  install -Dt "$to/bin" $NATIVE/offloadd $NATIVE/offloadctl
  install -m 644 -Dt "$to/lib" $NATIVE/liboffload.so
  install -m 644 -Dt "$to/lib/offloadd" $NATIVE/lib*.so.*
  install -m 644 -Dt "$to/include" client/include/offload.h client/include/offload_cpp.h
  install -m 644 -Dt "$to/lib/pkgconfig" deploy/sdk/offload.pc
  install -m 644 -Dt "$to/lib/cmake/offload" deploy/sdk/*.cmake
  sed -i "s/@VERSION@/$VERSION/" "$to"/lib/pkgconfig/* "$to"/lib/cmake/offload/*
  install -m 644 -Dt "$to/share/offloadd" proto/offloadd.proto deploy/grafana.json
  install -m 644 -Dt "$to/share/doc/offloadd" README.md LICENSE $NATIVE/THIRD_PARTY_LICENSES
  install -m 644 -Dt "$to/share/doc/offloadd/docs" docs/*
  install -m 644 -Dt "$to/share/doc/offloadd/examples" deploy/examples/* examples/*.{py,cc,cu}
  # These links lead into the source tree.
  sed -i -E 's|\[([^]]*)\]\(\.\./[^)]*\)|\1|g' "$to"/share/doc/offloadd/docs/*.md
  for file in offloadctl.1 offloadd.8; do
    install -m 644 -D deploy/completion.bash "$to/share/bash-completion/completions/${file%.*}"
    mkdir -p "$to/share/man/man${file#*.}"
    help2man --no-info -s "${file#*.}" -i "deploy/man/${file%.*}.h2m" "$to/bin/${file%.*}" |
      gzip -9n >"$to/share/man/man${file#*.}/$file.gz"
  done
}

package_sdk() {
  local name=offloadd-$VERSION-linux-$HOSTTYPE
  local stage=build/stage/$name
  rm -rf "$stage"
  stage_prefix "$stage"
  install -m 644 -Dt "$stage/share/offloadd/systemd" deploy/systemd/*
  cp deploy/sdk/offload.BUILD "$stage/BUILD.bazel"
  echo "module(name = \"offloadd\", version = \"$VERSION\")" >"$stage/MODULE.bazel"
  touch "$stage/WORKSPACE"
  tar -C build/stage --owner=0 --group=0 -czf "$DIST/$name.tar.gz" "$name"
  echo "$DIST/$name.tar.gz"
}

package_deb() {
  local stage=build/stage/deb architecture glibc
  architecture=$(dpkg --print-architecture)
  glibc=$(objdump -T $NATIVE/{lib,offload}* | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -1)
  rm -rf $stage
  stage_prefix $stage/usr
  install -m 644 -Dt $stage/lib/systemd/system deploy/systemd/offloadd.service
  install -m 644 -Dt $stage/etc/offloadd deploy/systemd/offloadd.conf
  install -m 644 -D deploy/systemd/offloadd.sysusers $stage/usr/lib/sysusers.d/offloadd.conf
  printf 'offloadd is under the Apache License 2.0: see /usr/share/common-licenses/Apache-2.0.\n%s\n' \
    'THIRD_PARTY_LICENSES has the copyright of the libraries in it.' >$stage/usr/share/doc/offloadd/copyright
  install -Dt $stage/DEBIAN deploy/debian/p*
  echo /etc/offloadd/offloadd.conf >$stage/DEBIAN/conffiles
  echo 'activate-noawait ldconfig' >$stage/DEBIAN/triggers
  sed "s/@VERSION@/$VERSION/; s/@ARCHITECTURE@/$architecture/; s/@GLIBC@/$glibc/
       s/@SIZE@/$(du -sk --apparent-size $stage | cut -f1)/" deploy/debian/control >$stage/DEBIAN/control
  dpkg-deb --root-owner-group --build $stage "$DIST/offloadd_${VERSION}_$architecture.deb" >&2
  echo "$DIST/offloadd_${VERSION}_$architecture.deb"
}

package_wheel() {
  local tools=$CACHE/wheel-tools stage=build/stage/wheel
  need_venv "$tools"
  [[ -x $tools/bin/auditwheel ]] || "$tools/bin/pip" install -q auditwheel patchelf >&2
  rm -rf $stage $DIST/*.whl
  "$tools/bin/pip" wheel -q --no-deps -w $stage . >&2
  # This only checks and tags it: the libraries that it needs are inside already.
  PATH=$tools/bin:$PATH auditwheel repair -w $DIST $stage/*.whl >&2
  ls $DIST/*.whl
}

package() {
  local kind
  (($#)) || set -- wheel deb sdk
  for kind; do
    [[ $kind =~ ^(wheel|deb|sdk)$ ]] || die "there is no package '$kind', only wheel, deb and sdk"
  done
  umask 022
  export OFFLOADD_CUDA=${OFFLOADD_CUDA:-1} # Packages are for other machines.
  in_stages install_all build true
  mkdir -p $DIST
  for kind; do "package_$kind"; done
}
