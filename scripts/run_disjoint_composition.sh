#!/usr/bin/env bash
# Fit one controller on GSM8K and one on MBPP, compose them, and measure each task's retention.
#
# MODEL, GATES, STEPS   the model; gates per controller; maximum training steps (no limit)
# GSM8K, MBPP           each a dataset name, or a file or directory with all of its splits
# GSM8K_TRAIN, GSM8K_EVAL, MBPP_TRAIN, MBPP_EVAL   the same, for splits at separate paths
# N, ANSWERS            test rows per task (100); GSM8K answers to generate (50)
# SWEEP                 other gate counts to fit and compare (1024,10000)
# OUT, FORCE            the output directory; FORCE=1 overwrites an earlier run in it
set -euo pipefail

model=${MODEL:-smollm2-135m}
output_directory=${OUT:-runs/disjoint_composition}
gsm8k_train=${GSM8K_TRAIN:-${GSM8K:-gsm8k}}
gsm8k_eval=${GSM8K_EVAL:-${GSM8K:-gsm8k}}
mbpp_train=${MBPP_TRAIN:-${MBPP:-mbpp}}
mbpp_eval=${MBPP_EVAL:-${MBPP:-mbpp}}

# Use the checkout's virtual environment, unless another one is active.
PATH=$PATH:$(dirname "$0")/../.venv/bin
python=$(dirname "$(command -v interp-audit)")/python
force=
if [[ ${FORCE:-0} != 0 ]]; then force=--force; fi
if [[ -z $force && -d $output_directory && -n $(ls -A "$output_directory") ]]; then
  echo "Error: $output_directory is not empty. Set another OUT, or overwrite with FORCE=1." >&2
  exit 2
fi

fit_controller() {  # arguments: the task name, and its training data
  interp-audit fit --model "$model" --train "$2" --out "$output_directory/$1_controller.pt" \
    --gates "${GATES:-5000}" ${STEPS:+--steps "$STEPS"} $force
}
fit_controller gsm8k "$gsm8k_train"
fit_controller mbpp "$mbpp_train"

# The search takes only those rows of --validation that no controller was trained on.
interp-audit compose "$output_directory/gsm8k_controller.pt" "$output_directory/mbpp_controller.pt" --model "$model" \
  --data "$gsm8k_eval" --data "$mbpp_eval" --n "${N:-100}" --answers "${ANSWERS:-50}" \
  --search --validation "$gsm8k_train" --validation "$mbpp_train" \
  --train "$gsm8k_train" --train "$mbpp_train" --gates "${SWEEP:-1024,10000}" \
  --out "$output_directory/composed_controller.pt" $force

# Write one file per task and condition, from the metrics in the composition report.
"$python" - "$output_directory" <<'PYTHON'
import json
import sys
from pathlib import Path

directory = Path(sys.argv[1])
report = json.loads((directory / "composition_report.json").read_text())
for metrics in report["behaviour"]["outcomes"]:
    name = f"eval_{metrics['task']}_{metrics['condition']}.json".replace(" ", "_")
    (directory / name).write_text(json.dumps(metrics | {"provenance": report["provenance"]}, indent=2))
PYTHON
