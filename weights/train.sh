#!/usr/bin/env bash
# Train both bundled models. Run the same line again to resume.
#   weights/train.sh OBJECTS PHOTOS RUNS          from nothing
#   weights/train.sh OBJECTS PHOTOS RUNS STEPS    on from the bundled weights, for STEPS more
set -euo pipefail
objects=${1:?name a folder of meshes} photos=${2:?name a folder of photos}
runs=${3:?name a folder for the runs} steps=${4:-}

candle render "$objects" --textures "$photos" -o "$runs/renders" \
    --count "${SCENES:-700}" --size 160 --seed 13

# train MODEL CROP
train() {
    local more=()
    if [ -n "$steps" ]; then
        local stage="name='more', crop=$2, steps=$steps, batch=24, rate=1.3e-3, warmup_steps=20"
        more=(--init "$1" --set "stages=[{$stage}]" --set "seed=${SEED:-100}")
    fi
    candle train "$photos" "$runs/renders" -o "$runs/$1" --recipe "$(dirname "$0")/$1.toml" \
        --resume ${more[@]+"${more[@]}"}
}

train candle-small 128
train densesr-small 64
echo "The models are $runs/candle-small/last.safetensors and $runs/densesr-small/last.safetensors"
