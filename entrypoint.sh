#!/bin/sh
# The image's entry point. Options train, Lockstep's commands go to it, and any other command runs as given.
set -eu
app=$(dirname "$0")

if [ -d outputs ] && [ ! -w outputs ]; then
  echo "User $(id -u) cannot write to the folder mounted on $PWD/outputs. Create it before \`docker run\`," \
    "and pass --user \"\$(id -u):\$(id -g)\"." >&2
fi
if [ "$(find /dev -maxdepth 1 -name 'nvidia[0-9]*' | wc -l)" -gt 1 ] &&
  [ "$(df -m --output=size /dev/shm | tail -n 1)" -lt 256 ]; then
  echo "ddp on several GPUs may need more shared memory than this container has. Pass --shm-size=2g." >&2
fi

# `exec`, so that the signal from `docker stop` reaches the run.
case "${1:-}" in
  "" | -* | "~"* | *=*) exec python "$app/train.py" "$@" ;;
  train | train.py | eval | eval.py)
    script="$app/${1%.py}.py"
    shift
    exec python "$script" "$@"
    ;;
  rerun | compare | verify | export | new) exec lockstep "$@" ;;
  *) exec "$@" ;;
esac
