#!/usr/bin/env bash
# What sbatch runs. Slurm executes a spooled copy, so every path comes as an argument.
#
#   slurm_job_proxy.sh RUN SUBMISSION                   one link of a chain
#   slurm_job_proxy.sh SWEEP --array TABLE              one task of a job array
#   slurm_job_proxy.sh SWEEP --pack NAME CHAIN PYTHON   one job that takes trials in turn
#
# A shell that stayed between Slurm and the runner would die of the signal that asks for a
# checkpoint, and take the job with it. Hence `exec`.
set -euo pipefail

run=$1
submission=$2

if [[ $submission == --pack ]]; then
  python=$5
  [[ -x $python ]] || python=python3
  exec "$python" -I -S "$run/.snaplaunch/code/snaplaunch/job/__main__.py" pack "$run" "$3" "$4"
fi

if [[ $submission == --array ]]; then
  line=$(sed -n "$((SLURM_ARRAY_TASK_ID + 1))p" "$run/.snaplaunch/arrays/$3")
  read -r trial submission log <<<"$line"
  run=$run/trials/$trial
  exec >>"$run/$log" 2>&1
fi

exec bash "$run/training_cmd.sh" --link "$submission"
