#!/bin/sh
# A CI smoke check: does this machine's device give the reference's bits? Any status but 0 is no.
# Usage: smoke_check.sh [DEVICE]
set -eu
device="${1:-auto}"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
    qtool "$@" --device cpu-ref -o golden.npy -q
    qtool "$@" --device "$device" -o result.npy -q
    qtool compare golden.npy result.npy
}

qtool vectors quantize --scale 0.0371 --offset 131 -o floats.npy -q
qtool vectors requantize-gemm --multiplier 0.25 --offset 128 -o acc.npy -q
check quantize floats.npy --scale 0.0371 --offset 131
cp golden.npy codes.npy
check dequantize codes.npy
check cast floats.npy --dtype bfloat16
check requantize-gemm acc.npy --multiplier 0.25 --offset 128 --match tflite
