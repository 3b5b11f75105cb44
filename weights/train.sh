#!/usr/bin/env bash
# Train both bundled models: weights/train.sh PHOTOS RUNS. Run it again to resume.
set -euo pipefail
photos=$1 runs=$2 recipes=$(dirname "$0")

train() {
    candle train "$photos" "$runs/renders" -o "$runs/$1" --recipe "$recipes/$1.toml" --resume "${@:2}"
}

candle render "$photos" -o "$runs/renders" --count 200 --size 144
candle train "$photos" -o "$runs/leg1" --recipe small --resume
previous=leg1
for recipe in "$recipes"/leg*.toml; do
    leg=$(basename "$recipe" .toml)
    train "$leg" --init "$runs/$previous/last.safetensors"
    previous=$leg
done
train densesr-small
echo "candle-small is $runs/$previous/last.safetensors; densesr-small is $runs/densesr-small/last.safetensors"
