package main

/*
#include "bridge.h"

static int isRequested(gocclInterrupt interrupt) { return interrupt.requested(interrupt.arg); }
*/
import "C"

import (
	"context"
	"sync"
	"time"
)

const interruptPeriod = 100 * time.Millisecond

// interruptible is the context of a blocking call that the caller may stop. Only the waiting thread calls Err.
type interruptible struct {
	context.Context
	interrupt C.gocclInterrupt
	err       error
}

var interruptibles = sync.Pool{New: func() any { return &interruptible{Context: context.Background()} }}

func (i *interruptible) Err() error {
	if i.err == nil && C.isRequested(i.interrupt) != 0 {
		i.err = context.Canceled
	}
	return i.err
}

// contextFor returns a context that ends when interrupt asks. Pass it to releaseContext afterwards.
func contextFor(interrupt *C.gocclInterrupt) context.Context {
	if interrupt.requested == nil {
		return context.Background()
	}
	i := interruptibles.Get().(*interruptible)
	i.interrupt, i.err = *interrupt, nil
	return i
}

func releaseContext(ctx context.Context) {
	if i, ok := ctx.(*interruptible); ok {
		interruptibles.Put(i)
	}
}

// await returns a goroutine's result. Meanwhile it polls interrupt, and calls stop if that asks. Use it in place of
// contextFor when the context reaches other goroutines, because only the caller's thread may run the interrupt
// function.
func await(result <-chan error, interrupt C.gocclInterrupt, stop func()) error {
	ticker := time.NewTicker(interruptPeriod)
	defer ticker.Stop()
	for interrupt.requested != nil {
		select {
		case err := <-result:
			return err
		case <-ticker.C:
			if C.isRequested(interrupt) != 0 {
				stop()
				return <-result
			}
		}
	}
	return <-result
}

// interruptibly runs f with a context that ends when interrupt asks.
func interruptibly(interrupt *C.gocclInterrupt, f func(context.Context) error) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	return await(spawn(func() error { return f(ctx) }), *interrupt, cancel)
}
