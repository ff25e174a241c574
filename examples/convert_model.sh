#!/bin/sh
# A conversion pipeline: plan, convert within an error budget, and check the way back.
# Usage: convert_model.sh IN.safetensors OUT.safetensors   (.h5 and .npz work too)
set -eu
recipe="$(dirname "$0")/recipe.toml"

qtool quantize "$1" -o "$2" --recipe "$recipe" --dtype int8 --axis 0 --dry-run
qtool quantize "$1" -o "$2" --recipe "$recipe" --dtype int8 --axis 0 \
    --min-sqnr 18 --report "$2.json"
qtool compare "$1" "$2" --min-sqnr 18
