#!/usr/bin/env bash
# Checks and times the CUDA kernel, in under 10 minutes, and writes gpu_check.json. It installs
# nothing and needs no network. Arguments go to experiments.bench gpu; --rehearse needs no GPU.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

# A GPU image's own Python will do, if the project has no environment here.
if [[ -n ${PYTHON:-} || ! -x $python ]]; then python=$(find_python); fi
if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("flax"))'; then
    echo "error: $python has no Flax. Run: $python -m pip install 'jax[cuda12]' flax optax" >&2
    exit 2
fi
case " $* " in
    *" --rehearse "* | *" --help "* | *" -h "*) ;;
    *) require_gpu ;;
esac
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -P -m experiments.bench gpu "$@"
