#!/usr/bin/env bash
# The init process of a machine: boot.sh NAME DISK HIDDEN [PRESERVED...]
# DISK is mounted as /tmp, an empty tmpfs covers the directory HIDDEN, and the PRESERVED ones stay visible.
set -euo pipefail
name=$1
disk=$2
hidden=$3

hostname "$name"
ip link set lo up
for preserved in "${@:4}"; do
  if [[ $preserved == /tmp/* ]]; then
    mkdir -p "$disk/${preserved#/tmp/}"
    mount --bind "$preserved" "$disk/${preserved#/tmp/}"
  fi
done
for file in passwd hosts; do mount --bind "$disk/$file" "/etc/$file"; done
for directory in "$hidden" /dev/shm /run; do mount -t tmpfs none "$directory"; done
mount --rbind "$disk" /tmp
echo up

# The pipe closes on any exit of the test. The kernel then removes every process and network link.
cat > /dev/null
exit
