#!/usr/bin/env bash
# Train both bundled models: weights/train.sh PHOTOS RUNS. Run it again to resume.
set -euo pipefail
photos=$1 runs=$2 recipes=$(dirname "$0")

# train NAME RENDERS [FLAG...]. A finished run is skipped: it could not resume on more renders.
train() {
    [ ! -e "$runs/$1.done" ] || return 0
    candle render "$photos" -o "$runs/renders" --count "$2" --size 144
    candle train "$photos" "$runs/renders" -o "$runs/$1" --recipe "$recipes/$1.toml" --resume "${@:3}"
    touch "$runs/$1.done"
}

# legs RENDERS NUMBER...
legs() {
    for number in "${@:2}"; do
        train "leg$number" "$1" --init "$runs/leg$((number - 1))/last.safetensors"
    done
}

candle train "$photos" -o "$runs/leg1" --recipe small --resume
train densesr-small 200
legs 200 2 3 4
legs 450 5
echo "The models are $runs/leg5/last.safetensors and $runs/densesr-small/last.safetensors"
