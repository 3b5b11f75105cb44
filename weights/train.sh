#!/usr/bin/env bash
# Train both bundled models: weights/train.sh PHOTOS RUNS. Run it again to resume.
set -euo pipefail
photos=$1 runs=$2 recipes=$(dirname "$0")

render() {
    candle render "$photos" -o "$runs/renders" --count "$1" --size 144
}

train() {
    candle train "$photos" "$runs/renders" -o "$runs/$1" --recipe "$recipes/$1.toml" --resume "${@:2}"
}

legs() {
    for number in "$@"; do
        train "leg$number" --init "$runs/leg$((number - 1))/last.safetensors"
    done
}

# Once the renders have grown, the earlier runs are finished, and could not resume on them.
if [ ! -e "$runs/early-legs-done" ]; then
    candle train "$photos" -o "$runs/leg1" --recipe small --resume
    render 200
    train densesr-small
    legs 2 3 4
    touch "$runs/early-legs-done"
fi
render 450
legs 5 6 7
echo "The models are $runs/leg7/last.safetensors and $runs/densesr-small/last.safetensors"
