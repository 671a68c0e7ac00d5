package main

// #include "bridge.h"
import "C"

//export goCommOfferAddress
func goCommOfferAddress(handle C.gocclComm, address *C.char) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	return report(live.OfferAddress(C.GoString(address)))
}

//export goCommTunnel
func goCommTunnel(handle C.gocclComm, rank C.int, port *C.int) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	_, live, err := liveComm(handle)
	if err != nil {
		return report(err)
	}
	if port == nil {
		return report(badArgument("the pointer for the port is NULL"))
	}
	opened, err := live.Tunnel(int(rank))
	*port = C.int(opened)
	return report(err)
}
