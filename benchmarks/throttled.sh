#!/usr/bin/env bash
# Runs a command as N ranks, each in a network namespace of its own behind a rate limit.
#
#     bash benchmarks/throttled.sh N RATE COMMAND...
#     bash benchmarks/throttled.sh 2 200mbit python benchmarks/strategies.py
#
# It needs Linux, iproute2, and root or user namespaces. The machine's own network is not touched:
# the bridge between the ranks lies in one more namespace, and all of them end with the ranks.
set -euo pipefail
if [ -z "${IN_OWN_NETWORK:-}" ]; then
    IN_OWN_NETWORK=1 exec unshare --map-root-user --net --mount bash "$0" "$@"
fi
ranks=$1 rate=$2
shift 2
mount -t tmpfs none /run
ip link add name switch up type bridge
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
for ((rank = 0; rank < ranks; rank++)); do
    ip netns add "rank$rank"
    ip link add name "port$rank" master switch up mtu 9000 type veth \
        peer name throttled mtu 9000 netns "rank$rank"
    ip -n "rank$rank" address add "10.0.0.$((rank + 1))/24" dev throttled
    ip -n "rank$rank" link set throttled up
    ip -n "rank$rank" link set lo up
    limit=(root tbf rate "$rate" burst 128kb limit 32mb)
    tc -n "rank$rank" qdisc add dev throttled "${limit[@]}"  # what the rank sends
    tc qdisc add dev "port$rank" "${limit[@]}"  # and what it receives
    RANK=$rank WORLD_SIZE=$ranks LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=10.0.0.1 \
        MASTER_PORT=29500 GLOO_SOCKET_IFNAME=throttled OMP_NUM_THREADS=1 \
        ip netns exec "rank$rank" "$@" &
done
for ((rank = 0; rank < ranks; rank++)); do
    wait -n
done
