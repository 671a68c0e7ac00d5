package core

import (
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/fault"
)

// UniqueID names a communicator that is about to form. It holds a secret: whoever has it can join. If it was made with
// GOCCL_TOKEN set, joining takes that token too.
type UniqueID [128]byte

// NewUniqueID makes an id for one communicator. This process serves the ranks' rendezvous, and must live until they
// have all called [Init]. If NCCL_COMM_ID is set they meet at that address instead, and every rank gets the same id.
func NewUniqueID() (UniqueID, error) {
	settings, err := config.Load()
	if err != nil {
		return UniqueID{}, err
	}
	if settings.Server != "" {
		id, err := control.ServedID(settings.Server, "")
		if err != nil {
			err = fault.Wrap(fault.InvalidArgument, err, "NCCL_COMM_ID")
		}
		return UniqueID(id), err
	}
	id, err := control.NewID(settings)
	return UniqueID(id), err
}

// UniqueIDAt returns the id of a named job at a `goccl serve`, whose address is host:port. Every rank can make it for
// itself, and it can be used again. With no address, it is a new id that this process serves, whatever NCCL_COMM_ID says.
func UniqueIDAt(address, job string) (UniqueID, error) {
	if address != "" {
		id, err := control.ServedID(address, job)
		return UniqueID(id), err
	}
	settings, err := config.Load()
	if err != nil {
		return UniqueID{}, err
	}
	id, err := control.NewID(settings)
	return UniqueID(id), err
}
