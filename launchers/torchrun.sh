#!/usr/bin/env bash
# One party on each host under torchrun. Run it on every host, each with its own RANK:
#
#     launchers/torchrun.sh RANK WORLD_SIZE MASTER_ADDR [--provider TTP] script.py [ARGS]
#
# Every host needs the same ~/.config/mpcpack/secret. Two parties need no dealer. More pass
# --provider TTP, and one more host runs the dealer:
#
#     mpcpack party --dealer --world-size WORLD_SIZE --master-addr MASTER_ADDR
set -euo pipefail
[ $# -ge 4 ] || { echo "usage: $0 RANK WORLD_SIZE MASTER_ADDR script.py [ARGS]" >&2; exit 2; }

# The static rendezvous keeps each host's rank fixed. An elastic one would hand a party's rank,
# and so its role, to whichever host came first.
exec "${PYTHON:-python}" -m torch.distributed.run \
    --node-rank "$1" --nnodes "$2" --nproc-per-node 1 \
    --master-addr "$3" --master-port "${MASTER_PORT:-29500}" \
    -m mpcpack party "${@:4}"
