#!/usr/bin/env bash
# Train candle-small, in legs. Run the same line again to resume.
#   weights/train.sh DATA RUNS              trains as many legs as the bundled weights have had
#   weights/train.sh DATA RUNS LAST_LEG     trains the bundled weights further, up to that leg
# DATA has the folders objects/, materials/, SRD/ and photos/SOURCE/, as README.md describes.
set -euo pipefail
data=${1:?name the folder of data} runs=${2:?name a folder for the runs}
here=$(dirname "$0")
bundled_legs=1

mkdir -p "$runs"
if [ ! -e "$runs/selected/done" ]; then
    python "$here/select_photos.py" "$runs/selected" "$data"/photos/*/
    touch "$runs/selected/done"
fi
candle render "$data/objects" -o "$runs/renders" --count 1300 --size 192 --samples 3 --seed 13 \
    --textures "$runs/selected/photos" --cutouts "$runs/selected/cutouts" --backdrops "$data/materials"
candle prepare "$data/SRD" -o "$runs/srd" --size 210x160 --validation-share 0.05

if [ $# -ge 3 ]; then
    first=$((bundled_legs + 1)) last=$3 start=candle-small
else
    # The first leg starts from the weights of candle 0.3.0, with blocks added.
    first=1 last=$bundled_legs start=$runs/start.safetensors
    git -C "$here" show 0a3625b:weights/candle-small.safetensors > "$runs/0.3.0.safetensors"
    python "$here/grow.py" "$runs/0.3.0.safetensors" "$start" 1 1 3 5
fi
for leg in $(seq "$first" "$last"); do
    candle train "$runs/renders" "$runs/selected/photos" "$data/materials" "$runs/srd" \
        -o "$runs/leg$leg" --recipe "$here/candle-small.toml" --set "seed=$leg" --init "$start" --resume
    start=$runs/leg$leg/last.safetensors
done
echo "The model is $start"
