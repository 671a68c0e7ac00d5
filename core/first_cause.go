package core

// A rank that meets a failure in one communicator often exits, and the ranks of its other communicators would then blame
// it. This file passes the first failure on to them, so that their errors can name it.

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"goccl/core/internal/control"
	"goccl/core/internal/fault"
)

const firstCause = "\n  The first cause was in communicator "

// warnFamily passes a failure on to the ranks of this actor's other communicators. This rank may now give up, and they
// should not blame it.
func (c *Comm) warnFamily(err *fault.Error) {
	_, cause, derived := strings.Cut(err.Message, firstCause)
	if !derived && (err.Code == fault.Aborted || err.Code == fault.InvalidUsage) {
		return
	} else if !derived {
		cause = c.label() + ": " + err.Message
	}
	if !familyWarnings.take() { // many have failed just now, and the first of them is the one that matters
		return
	}
	concerned, _ := binary.Append(nil, binary.LittleEndian, c.actors)
	for _, other := range c.family() {
		if group := other.group.Load(); other.failure.Err() == nil && len(group.Troubles()) < control.MaxTroubles {
			group.Mention(control.Trouble{Message: cause, Concerned: concerned, Calls: other.progress()})
		}
	}
}

// progress counts this rank's collectives, on both kinds of memory.
func (c *Comm) progress() uint64 {
	both := c.histories()
	return both[0].Until + both[1].Until
}

// flushFamily waits, briefly, until other ranks have heard all that this actor has told them.
func (c *Comm) flushFamily() {
	var flushing sync.WaitGroup
	for group, handler := range control.Unflushed() {
		if other, ok := handler.(*news); ok && other.connected.Load() && other.actor == c.actor && (*Comm)(other) != c {
			flushing.Go(group.Flush)
		}
	}
	if group := c.group.Load(); group != nil {
		group.Flush()
	}
	flushing.Wait()
}

// firstCauseOf returns a line on what may have made a rank go, or nothing. A failure is no cause if the rank had no part in
// it, or if this communicator has long gone on since.
func (c *Comm) firstCauseOf(rank int) string {
	const lasts, overtaken = time.Minute, 16
	if !c.connected.Load() {
		return ""
	}
	for _, t := range c.group.Load().Troubles() {
		concerned := make([]actor, len(t.Concerned)/8)
		_, _ = binary.Decode(t.Concerned, binary.LittleEndian, concerned)
		if strings.Contains(t.Message, fmt.Sprintf("pid %d) exited", c.group.Load().Member(rank).PID)) {
			return ""
		} else if time.Since(t.Learned) < lasts && c.progress() <= t.Calls+overtaken && slices.Contains(concerned, c.actors[rank]) {
			return firstCause + t.Message
		}
	}
	return ""
}
