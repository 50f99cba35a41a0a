#!/bin/busybox sh
# shellcheck shell=dash
# The Soft-RoCE guest's first process. It runs /job/run.sh inside the host's root, then powers off.
/bin/busybox --install -s /bin
trap 'sync; poweroff -f' EXIT
set -e

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done
mkdir -p /dev/shm
ln -s /proc/self/fd /dev/fd

nine_p=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$nine_p,ro,cache=loose" root /host
for folder in proc sys dev; do mount -o bind "/$folder" "/host/$folder"; done
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run
mkdir -m 1777 /host/run/tmp /host/run/job
mount -t 9p -o "$nine_p" job /host/run/job

status=0
chroot /host /bin/sh /run/job/run.sh </dev/null >/host/run/job/output 2>&1 || status=$?
echo "$status" >/host/run/job/status
