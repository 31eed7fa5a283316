#!/usr/bin/env bash
# Set up .venv, let the bundled model answer on a photograph, then train, test and draw both models on generated
# scenes. Everything is written under work_dirs/quickstart, and each run trains anew.
set -euo pipefail
source "$(dirname "$0")/setup_venv.sh"
out=work_dirs/quickstart
mkdir -p "$out"

echo "== dq-detr-open on NASA's portrait of Eileen Collins (public domain)"
photograph=$(python -c "import skimage.data; print(skimage.data.data_dir)")/astronaut.png
sentence="A smiling woman in an orange suit sits between a flag and a black helmet."
if ! mmground infer "$photograph" "$sentence" --model dq-detr-open --out-dir "$out/photograph"; then
    echo "That step downloads 700 MB from the Hugging Face hub. The rest needs no download." >&2
fi

train_and_test() { # MODEL
    local config=configs/demo/$1_shapes.py folder=$out/$1
    mim train mmdet "$config" --gpus 0 --work-dir "$folder" &&
        mim test mmdet "$config" --gpus 0 --work-dir "$folder" --checkpoint "$(cat "$folder/last_checkpoint")" \
            --show-dir "$PWD/$folder/pictures"
}

progress() { # MODEL: shorten mmengine's log to its lines of progress
    local line pattern='Epoch\(train\) +([][0-9/ ]+\]).*(eta: [0-9:]+).*( loss: [0-9.]+)'
    while read -r line; do
        [[ ! $line =~ $pattern ]] || echo "$1 ${BASH_REMATCH[1]} ${BASH_REMATCH[2]}${BASH_REMATCH[3]}"
    done
}

echo "== Training DQ-DETR and ReSC side by side, for a few minutes; the logs are $out/*.log"
cores=$(python -c "import os; print(len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count())")
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores < 4 ? 1 : 2))}
models=(dq-detr resc)
jobs=()
set -m # a process group for each job, so that an interruption ends the whole of it
trap 'kill -- "${jobs[@]/#/-}" 2>/dev/null; exit 130' INT TERM
for model in "${models[@]}"; do
    (train_and_test "$model" 2>&1 | tee "$out/$model.log" | progress "$model") </dev/null &
    jobs+=($!)
done
set +m

status=0
for job in "${jobs[@]}"; do
    wait "$job" || status=1
done
if ((status)); then
    tail -n 20 "$out"/*.log >&2
    exit 1
fi

for model in "${models[@]}"; do
    echo "== $model on unseen scenes, in percent; the pictures are in $out/$model/pictures"
    grep "Epoch(test)" "$out/$model.log" | tail -n 1 | grep -oE "(CMAP50|any_box/R@1|Acc@0.5): [0-9.]+"
done
