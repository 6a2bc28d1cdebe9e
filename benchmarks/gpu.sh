#!/usr/bin/env bash
# Checks and measures the CUDA path on one GPU. It needs no network, only `pip install ".[test]"`.
#
#     bash benchmarks/gpu.sh [FOLDER]
#
# Each part has a time limit, and the limits add up to under ten minutes. A part that fails does not
# stop the others. Their output is also written to FOLDER (default: gpu-results).
set -uo pipefail
cd "$(dirname "$0")/.."
results=${1:-gpu-results} status=0
python -c "import torch; print(torch.cuda.get_device_name())" || exit
mkdir -p "$results"

part() {
    local name=$1 limit=$2
    shift 2
    timeout "$limit" python -m "$@" 2>&1 | tee "$results/$name.txt" || { status=1; echo "FAILED: $name"; }
}

shape=(--dtype bfloat16 --heads 32/8 --head-dim 128)
part tests 280 pytest -q tests/test_{cuda,kernels,flex_kernel,decode_triton}.py
part attention 200 dtensor_cp bench --emulate 8 --seq-len 65536 --mask causal packed "${shape[@]}"
part decode 80 dtensor_cp bench decode --nproc 1 --seq-len 65536 1048576 --repeats 25 "${shape[@]}"
exit "$status"
