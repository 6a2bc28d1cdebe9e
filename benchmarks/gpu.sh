#!/usr/bin/env bash
# Checks and measures the CUDA path on one GPU. It needs no network, only `pip install ".[test]"`.
#
#     bash benchmarks/gpu.sh [FOLDER [PART ...]]
#
# Each part has a time limit, and the limits add up to under ten minutes. A part that fails does not
# stop the others. Each writes its output to FOLDER (default: gpu-results) as it goes.
set -uo pipefail
cd "$(dirname "$0")/.."
results=${1:-gpu-results} wanted=" ${*:2} " status=0
export PYTHONUNBUFFERED=1
python -c "import torch; print(torch.cuda.get_device_name())" || exit
mkdir -p "$results"

part() {
    local name=$1 limit=$2
    shift 2
    [[ $wanted == "  " || $wanted == *" $name "* ]] || return 0
    timeout -s INT -k 5 "$limit" python "$@" 2>&1 | tee "$results/$name.txt" || { status=1; echo "FAILED: $name"; }
}

shape=(--dtype bfloat16 --heads 32/8 --head-dim 128)
part demo 50 -m dtensor_cp demo
# Most of the tests' time goes into compiling, which workers do side by side.
TORCHINDUCTOR_COMPILE_THREADS=1 part tests 240 -m pytest -q -n auto --maxprocesses 12 --tb=short \
    tests/attention/test_cuda.py tests/decode/test_{cuda_checks,decode_triton}.py \
    tests/kernels/test_{gpu_backends,gpu_counts,flex_kernel,kernels}.py \
    tests/cli/test_gpu_choice.py tests/integrations/test_attention_functions.py
part attention 180 -m dtensor_cp bench --emulate 8 --seq-len 131072 --repeats 6 "${shape[@]}" \
    --mask causal packed window:4096 window:1024
part decode 40 -m dtensor_cp bench decode --nproc 1 --seq-len 16384 131072 1048576 --repeats 9 "${shape[@]}"
part backends 80 benchmarks/backends.py
exit "$status"
