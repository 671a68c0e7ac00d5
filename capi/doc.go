// Command capi is libgoccl-core.so, which gives C programs package core. It only translates: it checks what C can get
// wrong, turns handles and C structures into core's values, and turns errors and panics into result codes.
//
// Programs do not link to it. They link to a front, libgoccl.so or libnccl.so.2, which is plain C and loads this
// library at first use (see front/front.h). A front calls the functions that are exported here through the table in
// bridge.h, which bridge.c fills in.
//
// The package owns the tables of handles (handles.go), and the state that NCCL's interface adds to a communicator or
// keeps for an open group.
//
// To follow a call, start at goRun in calls.go for goccl.h, or at goNcclCall in nccl.go for nccl.h. To see how a
// communicator is made, start at create in comm.go, or at goNcclInit in nccl_init.go.
//
// Every export starts with the same two lines. It defers guard, because a panic that reached C would end the host
// process. Then it calls reserveStack, which makes room for the host's signal handlers.
package main
