#!/usr/bin/env bash
# Train DQ-DETR's decoder on 10,000 captions for six epochs, with one setting of its recipe changed at a time.
# Usage: recipe_trials.sh SCORES.csv [SEED...]. Each run adds a row, and a run that has its row is skipped.
set -euo pipefail
tools=$(dirname "$0")
source "$tools/find_python.sh"

scores=$1 head=model.bbox_head
seeds=${*:2}
declare -A changes=(
    [recipe]=""
    [mean-cost]="$head.matcher.sum_tokens=False"
    [temperature-10000]="$head.attention.position_temperature=10000 model.encoder.position_temperature=10000"
    [small-anchors]="$head.start.any_size=False"
    [unmarked-denoising]="$head.denoising.content_std=0.02"
    [look-forward-once]="$head.look_forward_twice=False"
    [added-positions]="$head.separate_positions=False"
    [scales-per-layer]="$head.share_scales=False"
    [dropout]="$head.dropout=0.1"
    [moving-average]="" # a hook, which the config below adds
)

[[ -e $scores ]] || echo "trial,seed,CMAP50,R@1" >"$scores"
for seed in ${seeds:-0 1 2}; do
    for trial in $(printf '%s\n' "${!changes[@]}" | sort); do
        grep -q "^$trial,$seed," "$scores" && continue
        run=work_dirs/recipe_trials/$trial-$seed
        mkdir -p "$run"
        cat >"$run.py" <<CONFIG
_base_ = "$(realpath "$tools/../configs/dq_detr/dq-detr_tiny_paper-decoder_flickr30k.py")"
train_dataloader = dict(dataset=dict(indices=10000))
train_cfg = dict(max_epochs=6, val_interval=6)
randomness = dict(seed=$seed)
custom_hooks = [dict(type="StepEMAHook")] if "$trial" == "moving-average" else []
CONFIG
        "$PYTHON" "$tools/train.py" "$run.py" --work-dir "$run" --resume --cfg-options log_level=INFO ${changes[$trial]}
        grep -h CMAP50 "$run"/*/vis_data/scalars.json | tail -n 1 | "$PYTHON" -c \
            "import json; row = json.loads(input()); print(f'$trial,$seed,{row[\"CMAP50\"]:.2f},{row[\"any_box/R@1\"]:.2f}')" >>"$scores"
    done
done
