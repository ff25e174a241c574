#!/bin/sh
# One layer's golden vectors as hex, a Verilog output stage with a bug, and qtool naming the bug.
# Usage: verilog_stage.sh MODEL INPUT LAYER [OPTIONS OF IVERILOG]. It writes to the current folder.
# LAYER is an int8 layer with weights, such as 002_conv_2d, that clamps to the whole range of int8.
set -eu
model=$1 input=$2 layer=$3
shift 3

qtool trace "$model" "$input" --tensor "$layer" -o golden.hex -q
for part in accumulators bias multiplier shift; do
    qtool trace "$model" "$input" --keep accumulators,constants \
        --tensor "$layer.$part" -o $part.hex -q
done

qtool trace "$model" "$input" --tensor "$layer" -o golden.npy -q
offset=$(qtool inspect golden.npy --json | sed -n 's/ *"offset": \(.*\),/\1/p')
iverilog "$@" -o bench -Pbench.OFFSET="$offset" -Pbench.VALUES="$(grep -vc // golden.hex)" \
    -Pbench.CHANNELS="$(grep -vc // bias.hex)" "$(dirname "$0")/output_stage.v"
vvp -n bench

mkdir -p dumps
mv dump.hex "dumps/$layer.hex"
qtool trace "$model" "$input" --expect dumps/
