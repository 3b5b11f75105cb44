#!/usr/bin/env bash
# Train candle-small, in legs. Run the same line again to resume.
#   weights/train.sh DATA RUNS              repeats the last two legs of the bundled weights
#   weights/train.sh DATA RUNS LAST_LEG     trains the bundled weights further, up to that leg
# DATA has the folders objects/, materials/, SRD/ and photos/SOURCE/, as README.md describes.
# TRAIN_FLAGS may hold more flags for `candle train`, such as --devices 2.
set -euo pipefail
data=${1:?name the folder of data} runs=${2:?name a folder for the runs}
here=$(dirname "$0")
bundled_legs=6
read -ra flags <<< "${TRAIN_FLAGS:-}"

mkdir -p "$runs"
if [ ! -e "$runs/selected/done" ]; then
    python "$here/select_photos.py" "$runs/selected" "$data"/photos/*/
    touch "$runs/selected/done"
fi
candle render "$data/objects" -o "$runs/renders" --count 2600 --size 192 --samples 3 --seed 14 \
    --textures "$runs/selected/photos" --cutouts "$runs/selected/cutouts" --backdrops "$data/materials"
candle prepare "$data/SRD" -o "$runs/srd" --size 210x160 --validation-share 0.05
python "$here/island_shadows.py" "$runs/islands" "$data/materials"

if [ $# -ge 3 ]; then
    first=$((bundled_legs + 1)) last=$3 start=candle-small
else
    # Commit 7b31ff1 has the weights of the fourth leg, and the train.sh that made them.
    first=5 last=$bundled_legs start=$runs/start.safetensors
    git -C "$here" show 7b31ff1:weights/candle-small.safetensors > "$start"
fi
for leg in $(seq "$first" "$last"); do
    settings=(--set "seed=$leg")
    if [ "$leg" = 5 ]; then  # The fifth leg had fewer steps and a lower learning rate.
        settings+=(--set stages.0.steps=2250 --set stages.0.lr=5e-4)
    fi
    candle train "$runs/renders" "$runs/selected/photos" "$data/materials" "$runs/srd" "$runs/islands" \
        -o "$runs/leg$leg" --recipe "$here/candle-small.toml" "${settings[@]}" --init "$start" \
        --resume "${flags[@]}"
    start=$runs/leg$leg/last.safetensors
done
echo "The model is $start"
