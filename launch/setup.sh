# Sourced by the other scripts. `install EXTRAS` makes the virtual environment, installs the project
# with those extras (test,peers,lint or nothing), and sets $python. $PYTHON chooses the interpreter,
# and $VENV the environment's folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
python=$venv/bin/python

find_python() {
    local name
    for name in ${PYTHON:+"$PYTHON"} python3 python python3.{14,13,12,11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
        [[ $name != "${PYTHON:-}" ]] || break
    done
    echo "error: Python 3.11 or newer is needed. Install it, or name it in PYTHON." >&2
    exit 2
}

# CUDA 12's build serves the widest range of NVIDIA drivers and GPUs.
cuda_requirement() {
    if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then echo 'jax[cuda12]'; fi
}

install() {
    local extras=${1:-} base cuda stamp
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        base=$(find_python)
        "$base" -m venv "$venv" >&2
    fi
    cuda=$(cuda_requirement)
    # pip runs again only when what it is asked for changes, so later starts need no network.
    stamp=$venv/.installed-$({ echo "$root $extras $cuda"; cat "$root/pyproject.toml"; } | cksum | cut -d' ' -f1)
    if [[ ! -e $stamp ]]; then
        echo "Installing into $venv. The first time, this takes a few minutes." >&2
        "$python" -m pip install --quiet --disable-pip-version-check \
            --editable "$root${extras:+[$extras]}" ${cuda:+"$cuda"} >&2
        touch "$stamp"
    fi
}
