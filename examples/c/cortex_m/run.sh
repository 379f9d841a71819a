#!/bin/sh
# Builds firmware with the cases that were exported to the folder $1, and runs it on an emulated board.
# On Debian: apt install clang-19 lld-19 qemu-system-arm
set -e
here=$(dirname "$0")
clang-19 --target=thumbv7em-none-eabihf -mcpu=cortex-m7 -O2 -ffreestanding -nostdlib -fuse-ld=lld \
    -T "$here/memory.ld" -I"$1" "$here/main.c" "$here/two_sum.c" "$1"/*.c -o "$1/firmware"
qemu-system-arm -machine mps2-an500 -nic none -display none -semihosting -kernel "$1/firmware" 2>&1
