package main

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"

	"goccl/core"
)

// contactText is a gocclContact.
type contactText [core.ContactLength]byte

// The compiler checks that the two have one size.
var _ [C.sizeof_gocclContact]byte = contactText{}

//export goGetContact
func goGetContact(contact *C.gocclContact) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if contact == nil {
		return report(badArgument("the pointer for the contact is NULL"))
	}
	if err := refuseIfPrepared(); err != nil {
		return report(err)
	}
	text, err := core.NewContact()
	copy((*contactText)(unsafe.Pointer(contact))[:], text)
	return report(err)
}

//export goCommInitWithContacts
func goCommInitWithContacts(out *C.gocclComm, list *C.gocclContact, rank, size C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if list == nil || size < 1 {
		return report(badArgument("the list of contacts is NULL, or its length, %d, is not positive", size))
	}
	var contacts []string
	for _, text := range unsafe.Slice((*contactText)(unsafe.Pointer(list)), size) {
		contacts = append(contacts, string(text[:]))
	}
	return report(create(out, newComm(int(rank), int(size)), func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		return core.InitWithContacts(ctx, contacts, int(rank), cfg)
	}, config))
}
