#!/bin/sh
# From float weights to golden vectors for a fully-connected layer, then the rule behind a dump.
# It reads x.npy [M, K], w.npy [N, K] and bias.npy [N], all float, in the current folder.
set -eu

qtool quantize x.npy -o a.npy --dtype int8 --asymmetric --match tflite
qtool quantize w.npy -o b.npy --dtype int8 --axis 0 --match tflite
qtool requantize-gemm a.npy b.npy --transpose-b --bias bias.npy \
    --scale 0.125 --offset -3 --match tflite -o golden.npy

# Accumulators on which the runtimes' output stages differ. Here qtool stands in for the chip.
stage="--multiplier 0.25 --offset -3 --dtype int8"
qtool vectors requantize-gemm $stage -o probe.npy
qtool requantize-gemm probe.npy $stage --match tflite-single -o dump.bin -q

# Status 1: the dump is not what tflite gives, and the message says whose it is.
qtool requantize-gemm probe.npy $stage --match tflite --expect dump.bin -q || test $? = 1
