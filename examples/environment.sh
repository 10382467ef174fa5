# Sourced by the launchers. It sets ROOT, and uses the checkout's .venv unless another environment has lightrft.
set -euo pipefail
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
if ! command -v lightrft > /dev/null; then
    PATH="$ROOT/.venv/bin:$PATH"
    command -v lightrft > /dev/null || make -C "$ROOT" install
fi

# torchrun kills its ranks 30 s after a signal, which is too soon to end a step and save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}"

# needs_extra EXTRA MODULE: install an extra that is missing, but only into the checkout's .venv.
needs_extra() {
    [ "$(command -v lightrft)" -ef "$ROOT/.venv/bin/lightrft" ] || return 0
    "$ROOT/.venv/bin/python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2" ||
        make -C "$ROOT" "install-$1"
}

on_gpus() {
    # torchrun's own default, which it would announce in a banner.
    [ "${GPUS:-8}" = 1 ] || export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
    exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "${GPUS:-8}" -m lightrft "$@"
}
