# From the repository's root:  docker build -f docker/Dockerfile -t rdmap2p .
# The base may be any Debian or Ubuntu image whose python3 is, or would be, 3.10 or later.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:24.04-py3
FROM ${BASE_IMAGE}

# Only what the base lacks: NVIDIA's image has its own RDMA libraries, which Ubuntu's would break.
# The host keys that the package makes are removed in the same layer, so that no image holds one.
RUN set -e; packages=; \
    [ -x /usr/sbin/sshd ] || packages="openssh-server"; \
    ldconfig -p | grep -q 'libibverbs\.so\.1' || packages="$packages libibverbs1 ibverbs-providers"; \
    python3 -m pip --version >/dev/null 2>&1 || packages="$packages python3-pip"; \
    command -v "${CXX:-c++}" >/dev/null || packages="$packages g++ python3-dev"; \
    if [ -n "$packages" ]; then \
        apt-get update; \
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages; \
    fi; \
    rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /etc/ssh/ssh_host_*

COPY . /opt/rdmap2p
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir /opt/rdmap2p

ENTRYPOINT ["/bin/bash", "/opt/rdmap2p/docker/entrypoint.sh"]
CMD ["/bin/bash"]
