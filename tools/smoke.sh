#!/usr/bin/env bash
# Train, resume, test and infer with both models for a few iterations, in the active environment and the current
# folder. It needs an installed mmground, not a checkout.
#   MODELS   the demo configs to run (default: "dq-detr resc")
#   RANKS    how many processes the resumed epoch and the test use (default: 2)
set -euo pipefail

mmground doctor
package=$(python -c "import importlib.metadata as m; print('onedl-mmdetection' if any(m.distributions(name='onedl-mmdetection')) else 'mmdet')")
few=(train_dataloader.dataset.num_images=16 val_dataloader.dataset.num_images=3 test_dataloader.dataset.num_images=3)

for model in ${MODELS:-dq-detr resc}; do
    config=$(mmground configs "${model}_shapes" --out-dir configs)
    python -m mim train "$package" "$config" --gpus 0 --work-dir "$model" --cfg-options "${few[@]}" train_cfg.max_epochs=1
    python -m mim train "$package" "$config" --launcher pytorch --gpus "${RANKS:-2}" --work-dir "$model" --resume \
        --cfg-options "${few[@]}" train_cfg.max_epochs=2
    grep -rq --include="*.log" "resumed epoch: 1" "$model"
    python -m mim test "$package" "$config" --launcher pytorch --gpus "${RANKS:-2}" --work-dir "$model" \
        --checkpoint "$model/epoch_2.pth" --show-dir pictures --cfg-options "${few[@]}"
    scenes=(data/shapes/*_val_*/00000.png)
    mmground infer "${scenes[0]}" "the red circle" --model "$config" --weights "$model/epoch_2.pth" --out-dir "$model/inferred"
done
echo "Trained, resumed, tested and inferred."
