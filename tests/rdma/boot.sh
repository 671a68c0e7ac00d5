#!/bin/sh
# Usage: boot.sh KERNEL_DIRECTORY WORK_DIRECTORY SECONDS COMMAND...
# Boots a guest that has Soft-RoCE, runs the command there, and fails unless it succeeds within that time.
#
# The guest's files are this directory's scripts and WORK_DIRECTORY/bin, both in /tests, and this machine's own libfabric and
# tools. They all lie in its memory. It has no disk, and no network that leads outside.
set -eu

kernel=$1 work=$2 seconds=$3
shift 3
here=$(dirname "$0")
root=$work/root
libraries=/usr/lib/x86_64-linux-gnu
PATH=$PATH:/usr/sbin:/sbin

need() {
	[ -e "$1" ] || { echo "goccl needs $1: install $2" >&2; exit 1; }
}

# Copies programs or libraries into the guest, with the libraries that they load.
carry() {
	{ printf '%s\n' "$@"; ldd "$@" 2>/dev/null | grep -o '/[^ ]* (0x' | cut -d' ' -f1; } | sort -u |
		xargs cp --dereference --parents --target-directory "$root"
}

need $libraries/libfabric.so.1 libfabric1
need /etc/libibverbs.d/rxe.driver ibverbs-providers

rm -rf "$root"
mkdir -p "$root/dev" "$root/proc" "$root/sys" "$root/tmp" "$root/tests" "$root/tools" "$root/lib"
cp "$work"/bin/* "$here"/*.sh "$root/tests"
cp "$here/init.sh" "$root/init"
cp -r "$kernel/modules" "$root/lib"
busybox depmod -b "$root" "$(ls "$kernel/modules")"
carry $libraries/libfabric.so.1 $libraries/libibverbs/librxe-rdmav*.so /etc/libibverbs.d/rxe.driver
for program in "$work"/bin/* $(command -v busybox) $(command -v ip) $(command -v tc) $(command -v rdma); do
	carry "$(realpath "$program")"
	ln -s "$(realpath "$program")" "$root/tools/$(basename "$program")"
done
echo "$*" >"$root/command"
(cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$work/initramfs"

# The kernel's messages go to the first serial port, and the command's output to the second.
timeout --foreground "$seconds" qemu-system-x86_64 -accel tcg -cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt -smp 2 -m 4096 \
	-nodefaults -nic none -display none -no-reboot -serial "file:$work/kernel.log" -serial stdio \
	-kernel "$kernel/vmlinuz" -initrd "$work/initramfs" -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
	</dev/null | tee "$work/guest.log"
if ! grep -q '^the command succeeded' "$work/guest.log"; then
	echo "the guest failed, or did not finish in $seconds s; its kernel's messages are in $work/kernel.log" >&2
	exit 1
fi
