#!/usr/bin/env bash
# Runs the experiments of derecho_node.cfg, in the current folder, on the long-lived containers that
# node.cfg lists. Options are those of `rdmap2p sweep`. See docs/docker.md.
set -euo pipefail
script_name=automate_experiment.sh

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
# shellcheck source=scripts/common.sh
source "$root/scripts/common.sh"
find_config "$root" "$@"
find_rdmap2p "$root"

# The image's ways apply where the user has not chosen.
settings=$("${rdmap2p[@]}" config --config "$config" 2>&1) || fail "${settings#*error: }" 2
is_set() { grep -Eq "^  ($1) " <<<"$settings"; }
is_set ssh_user || export RDMAP2P_SSH_USER=root
is_set 'ssh_port|ssh_config' || export RDMAP2P_SSH_PORT=2222
is_set python || export RDMAP2P_PYTHON=python3
is_set launcher || set -- --launcher ssh "$@"

exec "${rdmap2p[@]}" sweep --config "$config" "$@"
