#!/tools/busybox sh
# The guest's first process. It makes three Soft-RoCE adapters on one switch, runs /command, and turns the guest off.
#
# Adapter rxeN lies on the interface cableN, whose other end is the switch's portN. This kernel's Soft-RoCE works only in the
# first network namespace, so all of them are in that one.

/tools/busybox mkdir -p /bin
/tools/busybox --install -s /bin
export PATH=/bin HOME=/tmp
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mkdir /dev/shm
echo "127.0.0.1 localhost" >/etc/hosts # without it, libfabric offers no verbs;ofi_rxm
exec >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 -onlcr

# busybox has a lesser ip of its own, which its shell would prefer.
ip() { /tools/ip "$@"; }

connect_adapters() (
	set -e
	modprobe -a crc32_generic rdma_rxe rdma_ucm veth bridge sch_netem
	sysctl -q -w net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.arp_ignore=1 net.ipv6.conf.default.accept_dad=0
	ip link set lo up
	ip link add switch up type bridge mcast_snooping 0

	# Every address is local, so packets would skip the cables. The rules for the adapters must come before the one for those.
	ip rule add pref 100 table local
	ip rule del pref 0
	for n in 0 1 2; do
		ip link add cable$n mtu 4200 type veth peer name port$n mtu 4200
		ip link set port$n up master switch
		ip link set cable$n up
		ip address add 192.0.2.1$n/24 dev cable$n
		ip route add 192.0.2.0/24 dev cable$n table 1$n
		ip route add throw 192.0.2.1$n table 1$n
		ip rule add pref 1 iif lo from 192.0.2.1$n table 1$n
		/tools/rdma link add rxe$n type rxe netdev cable$n
	done
)

connect_adapters
[ $? = 0 ] && (ulimit -l unlimited && cd /tests && PATH=/tools:/bin sh /command) && echo "the command succeeded"
stty -F /dev/ttyS1 onlcr # which waits until all output has left
poweroff -f
