package main

/*
#include <stdlib.h>

#include "bridge.h"

static inline int storeSet(gocclStore store, const char* key, const void* value, size_t size) {
	return store.set(store.arg, key, value, size);
}
static inline int storeGet(gocclStore store, const char* key, void* value, size_t* size) {
	return store.get(store.arg, key, value, size);
}
static inline int storeAdd(gocclStore store, const char* key, int64_t amount, int64_t* sum) {
	return store.add(store.arg, key, amount, sum);
}
*/
import "C"

import (
	"context"
	"unsafe"

	"github.com/pkg/errors"

	"goccl/core"
)

// callerStore is a core.Store over the caller's functions.
type callerStore struct{ functions C.gocclStore }

func (s callerStore) Set(key string, value []byte) error {
	return withKey("set", key, func(key *C.char) C.int {
		return C.storeSet(s.functions, key, unsafe.Pointer(unsafe.SliceData(value)), C.size_t(len(value)))
	})
}

func (s callerStore) Get(key string) ([]byte, error) {
	value := make([]byte, core.MaxStoreValue)
	size := C.size_t(len(value))
	err := withKey("get", key, func(key *C.char) C.int {
		return C.storeGet(s.functions, key, unsafe.Pointer(unsafe.SliceData(value)), &size)
	})
	return value[:min(size, C.size_t(len(value)))], err
}

func (s callerStore) Add(key string, amount int64) (int64, error) {
	var sum C.int64_t
	err := withKey("add", key, func(key *C.char) C.int { return C.storeAdd(s.functions, key, C.int64_t(amount), &sum) })
	return int64(sum), err
}

// withKey calls one of the store's functions, and turns its result into an error.
func withKey(function, key string, call func(key *C.char) C.int) error {
	text := C.CString(key)
	defer C.free(unsafe.Pointer(text))
	if result := call(text); result != 0 {
		return errors.Errorf("its %s function returned %d for the key %s", function, result, key)
	}
	return nil
}

//export goCommInitWithStore
func goCommInitWithStore(out *C.gocclComm, store *C.gocclStore, rank, size C.int, config *C.gocclConfig) (status C.Status) {
	defer guard(&status)
	reserveStack(false)
	if store == nil || store.set == nil || store.get == nil || store.add == nil {
		return report(badArgument("the store, or one of its functions, is NULL"))
	}
	shared := callerStore{*store}
	return report(create(out, newComm(int(rank), int(size)), func(ctx context.Context, cfg core.Config) (*core.Comm, error) {
		return core.InitWithStore(ctx, shared, int(rank), int(size), cfg)
	}, config))
}
