#!/usr/bin/env bash
# Train the bundled models further. Run the same line again to resume.
#   weights/train.sh OBJECTS PHOTOS SRD RUNS
set -euo pipefail
objects=${1:?name a folder of meshes} photos=${2:?name a folder of photos}
srd=${3:?name the folder of SRD} runs=${4:?name a folder for the runs}

candle render "$objects" --textures "$photos" -o "$runs/renders" --count 700 --size 160 --seed 13
candle prepare "$srd" -o "$runs/srd" --size 210x160 --validation-share 0.05

for model in candle-small densesr-small; do
    candle train "$photos" "$runs/renders" "$runs/srd" -o "$runs/$model" \
        --recipe "$(dirname "$0")/$model.toml" --init "$model" --resume
done
candle train "$runs/srd" -o "$runs/candle-srd" --recipe srd --init candle-small --resume
echo "Each model is best.safetensors, in its folder under $runs"
