#!/usr/bin/env bash
# Process 1 of a throw-away Slurm and SSH cluster. slurm.py starts it in new PID, mount and network
# namespaces, having written the daemons' files; when stdin ends, the kernel removes all of it.
#
#   slurm.sh STATE HOST...
#
# The first host runs slurmctld and the others slurmd. Host number N has sshd and three interfaces:
#   docker0  172.17.0.1 on every host, and first in the list: it leads nowhere
#   eth0     10.77.0.N, which the other hosts' /etc/hosts name; its own says 127.0.1.1, as Debian's does
#   fast0    10.79.0.N, a second network
set -euo pipefail
state=$1
shift

# A user who is not root must reach the tests' Python and sources, which may lie in a private home.
# Here, and nowhere else, such a folder is replaced by an open one that holds only those.
expose() {
    local closed=$1 path
    mkdir "$state/closed"
    mount --rbind "$closed" "$state/closed"
    mount -t tmpfs -o mode=755 tmpfs "$closed"
    for path in "${@:2}"; do
        mkdir -p "$path"
        mount --rbind "$state/closed${path#"$closed"}" "$path"
    done
    umount --recursive --lazy "$state/closed"
    rmdir "$state/closed"
}

add_host() {
    local host=$1 number=$2 device network
    ip netns add "$host"
    ip -n "$host" link set lo up
    ip -n "$host" link add docker0 up type bridge
    ip -n "$host" address add 172.17.0.1/16 dev docker0
    for network in eth0:10.77.0 fast0:10.79.0; do
        device=${network%:*}
        ip link add "$host-$device" up master "$device" type veth peer name "$device" netns "$host"
        ip -n "$host" address add "${network#*:}.$number/24" dev "$device"
        ip -n "$host" link set "$device" up
    done
    # shellcheck disable=SC2016
    nsenter "--net=/run/netns/$host" unshare --uts --mount env -i PATH=/usr/sbin:/usr/bin \
        SLURM_CONF="$state/slurm.conf" bash -ec '
        cd "$1/$2"
        hostname "$2"
        mount --bind hosts /etc/hosts
        mount --bind munge /run/munge
        mount --bind local "$1/local"
        munged --force --key-file="$1/munge.key" --pid-file=/run/munge/pid \
            --seed-file=/run/munge/seed --log-file="$PWD/munged.log"
        /usr/sbin/sshd -f "$1/sshd_config" -h "$PWD/host_key" -h "$PWD/other_key" -E "$PWD/sshd.log"
        if (($3 == 254)); then slurmctld; else slurmd; fi
        echo "up $2"
        exec sleep infinity >/dev/null' bash "$state" "$host" "$number" </dev/null &
}

umask 022
while IFS=$'\t' read -ra paths; do expose "${paths[@]}"; done <"$state/exposed"
mount --bind "$state/passwd" /etc/passwd
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/{munge,netns,sshd,lock}
ip link add eth0 up type bridge
ip link add fast0 up type bridge

number=0
for host; do
    add_host "$host" "$((number ? number : 254))"
    number=$((number + 1))
done
read -r _ || true
