# Sourced by ./run arm-test. The distribution has no cross builds of Highway or GoogleTest, so this
# compiles them with the kernels, outside Bazel, with the flags of .bazelrc and kernels/BUILD.
need_packages dpkg-dev g++-aarch64-linux-gnu googletest qemu-user
work=$CACHE/arm
[[ -d $(echo "$work"/highway-*) ]] || fetch_sources "$work" highway
highway=$(echo "$work"/highway-*)
gtest=/usr/src/googletest
printf '%s\n' kernels/*.cc "$highway"/hwy/{targets,per_target}.cc "$gtest"/googletest/src/gtest{-all,_main}.cc |
  xargs -P "$(nproc)" -I{} sh -c 'aarch64-linux-gnu-g++ "$@" -c {} -o "$0/$(basename {}).o"' "$work" \
    -std=c++20 -O2 -ffp-contract=off -I. -I"$highway" -I$gtest/googletest{,/include} -I$gtest/googlemock/include \
    '-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)'
aarch64-linux-gnu-g++ -static "$work"/*.o -o "$work/kernels_test"
qemu-aarch64 -cpu neoverse-n1 "$work/kernels_test" "$@"
