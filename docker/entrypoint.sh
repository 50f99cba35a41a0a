#!/usr/bin/env bash
# Starts sshd if keys are mounted, then runs the container's command.
#
#   /etc/rdmap2p/ssh/authorized_keys   who may log in as root; without it there is no sshd
#   /etc/rdmap2p/ssh/ssh_host_*_key    optional: host keys that outlast the container
#   RDMAP2P_SSH_ADDRESS, RDMAP2P_SSH_PORT   where it listens; by default everywhere, on 2222
set -euo pipefail
shopt -s nullglob

mounted=/etc/rdmap2p/ssh
state=/run/rdmap2p-ssh

start_sshd() {
    local name keys=("$mounted"/ssh_host_*_key) environment=()
    local options=(-p "${RDMAP2P_SSH_PORT:-2222}")
    if [[ -n ${RDMAP2P_SSH_ADDRESS:-} ]]; then
        options+=(-o "ListenAddress=$RDMAP2P_SSH_ADDRESS")
    fi

    # Mounted files have the host's owner and modes, which sshd would refuse.
    install -d -m 755 /run/sshd "$state"
    install -m 600 "$mounted/authorized_keys" "${keys[@]}" "$state"
    keys=("$state"/ssh_host_*_key)
    if ((${#keys[@]} == 0)); then
        keys=("$state/ssh_host_ed25519_key")
        ssh-keygen -q -t ed25519 -N '' -C '' -f "${keys[0]}"
    fi
    for name in "${keys[@]}"; do
        options+=(-h "$name")
        echo "host key: $(ssh-keygen -y -f "$name")" >&2
    done

    # A command over SSH would not see what the image and `run` have set.
    for name in PATH LD_LIBRARY_PATH "${!CUDA_@}" "${!NVIDIA_@}" "${!NCCL_@}"; do
        if [[ -n ${!name:-} && ${!name} != *[\"\\$'\n']* ]]; then
            environment+=("\"$name=${!name}\"")
        fi
    done

    # sshd writes its pid file once it listens.
    rm -f "$state/pid"
    /usr/sbin/sshd -D -e -f /dev/null "${options[@]}" -o "SetEnv=${environment[*]}" \
        -o "PidFile=$state/pid" -o "AuthorizedKeysFile=$state/authorized_keys" \
        -o AuthenticationMethods=publickey -o PermitRootLogin=prohibit-password \
        -o 'Subsystem=sftp internal-sftp' </dev/null &
    until [[ -s $state/pid ]]; do
        if ! kill -0 $! 2>/dev/null; then
            echo "sshd did not start; choose another RDMAP2P_SSH_ADDRESS or RDMAP2P_SSH_PORT" >&2
            exit 1
        fi
        sleep 0.05
    done
}

if [[ -f $mounted/authorized_keys ]]; then
    start_sshd
fi
# NVIDIA's images set up their CUDA compatibility libraries in their own entry point.
if [[ -x /opt/nvidia/nvidia_entrypoint.sh ]]; then
    set -- /opt/nvidia/nvidia_entrypoint.sh "$@"
fi
exec "$@"
