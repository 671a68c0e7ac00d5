#!/bin/sh
# Usage, in the guest: suites.sh FAULTS FIRST_SEED SUITE...
# Runs the suites, and fails if one fails or if the adapters' counters do not show its traffic.

faults=$1 seed=$2
shift 2
status=0

# counter NAME prints one of Soft-RoCE's own counters, for the two adapters that every suite uses.
counter() { cat /sys/class/infiniband/rxe[01]/ports/1/hw_counters/"$1" | xargs; }

# run TITLE COMMAND...
run() {
	echo "== $1"
	shift
	before="$(counter sent_pkts) $(counter rcvd_pkts)"
	{ "$@" -test.v -test.timeout 0 2>&1 || touch /tmp/failed; } | awk '!/^=== / { print; fflush() }'
	[ ! -e /tmp/failed ] || status=1
	sleep 0.1 # the kernel keeps a counter's value for 10 ms
	echo "$before $(counter sent_pkts) $(counter rcvd_pkts)" | awk '{
		printf "packets of rxe0 and rxe1: %d and %d sent, %d and %d received\n", $5 - $1, $6 - $2, $7 - $3, $8 - $4
		exit !($5 > $1 && $6 > $2 && $7 > $3 && $8 > $4)
	}' || { echo "FAIL: an adapter carried nothing"; status=1; }
}

campaign="./chaos.test -test.run Campaign -test.parallel 1 -seed $seed"

for suite; do
	case $suite in
	links)
		for provider in 'verbs;ofi_rxm' 'verbs;ofi_rxd'; do
			run "links over $provider" env FI_PROVIDER="$provider" GOCCL_TEST_PROVIDER="$provider" GOCCL_TEST_ADAPTERS='rxe0 rxe1' \
				timeout -s QUIT 600 ./fabric.test -test.run 'Conformance|FIN|Silent|TestAdapters'
		done
		;;
	collectives) run "collectives" env GOCCL_TEST_FAULT=none $campaign -faults 16 ;;
	faults) run "faults" $campaign -faults "$faults" ;;
	*)
		echo "there is no suite $suite"
		status=1
		;;
	esac
done
exit $status
