#!/bin/sh
# Usage: fetch-kernel.sh DIRECTORY
# Unpacks Debian's kernel there, with the modules that the guest needs. It installs nothing, and does not need root.
set -eu

target=$1
package=$(apt-cache depends linux-image-amd64 2>/dev/null | awk '/Depends: linux-image-/ { print $2; exit }')
if [ -z "$package" ]; then
	echo "goccl needs Debian's package linux-image-amd64: on Debian, run apt-get update" >&2
	exit 1
fi

mkdir -p "$target"
scratch=$(mktemp -d "$target/unpacking.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
timeout 600 apt-get download --quiet=2 "$package"
dpkg-deb --fsys-tarfile ./*.deb | tar --extract --wildcards './boot/vmlinuz-*' '*/infiniband/core/*' '*/rdma_rxe.ko*' \
	'*udp_tunnel.ko*' '*/configfs.ko*' '*/crc32_generic.ko*' '*/sch_netem.ko*' '*/veth.ko*' '*/bridge.ko*' '*/stp.ko*' '*/llc.ko*'
rm -rf "$target/modules"
mv "$(find . -type d -path '*/lib/modules')" "$target/modules"
mv boot/vmlinuz-* "$target/vmlinuz"
