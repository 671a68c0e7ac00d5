package core

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"goccl/core/internal/call"
	"goccl/core/internal/config"
	"goccl/core/internal/member"
	"goccl/transport"
)

var ctx = context.Background()

// hostOf places the ranks that connect makes.
var hostOf = func(int) int { return 0 }

func place(t testing.TB, placement func(rank int) int) {
	before := hostOf
	hostOf = placement
	t.Cleanup(func() { hostOf = before })
}

// platformOf is what the ranks that connect makes run on.
var platformOf = func(int) platform { return realPlatform() }

func runOn(t testing.TB, platforms func(rank int) platform) {
	before := platformOf
	platformOf = platforms
	t.Cleanup(func() { platformOf = before })
}

func initWith(id UniqueID, rank, size int, cfg Config, settings config.Settings) (*Comm, error) {
	return platformOf(rank).init(ctx, id, rank, size, cfg, &settings, member.Lineage{})
}

// linkType names the Go type of the link to a rank.
func linkType(c *Comm, rank int) (name string) {
	c.mesh.WithLinks(func(links []transport.Link) { name = fmt.Sprintf("%T", links[rank]) })
	return name
}

// unfinished lists a rank's calls, as its monitor sees them.
func unfinished(c *Comm) []call.Waiting { return c.monitor.Calls.Waiting(nil) }

func defaultSettings(t testing.TB) config.Settings {
	settings, err := config.Load()
	if err != nil {
		t.Error(err)
	}
	return settings
}

func initAt(t testing.TB, id UniqueID, rank, size int) (*Comm, error) {
	settings := defaultSettings(t)
	settings.HostID = fmt.Sprint(hostOf(rank))
	return initWith(id, rank, size, Config{Timeout: time.Minute}, settings)
}

// connect makes a communicator whose ranks all live in this process. A call that hangs fails with a timeout.
func connect(t testing.TB, size int) []*Comm {
	t.Helper()
	id, err := NewUniqueID()
	if err != nil {
		t.Fatal(err)
	}
	comms := make([]*Comm, size)
	if err := errors.Join(parallel(size, func(rank int) (err error) {
		comms[rank], err = initAt(t, id, rank, size)
		return err
	})...); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		parallel(size, func(rank int) error {
			comms[rank].Abort()
			return comms[rank].Destroy()
		})
	})
	return comms
}

func parallel(size int, f func(rank int) error) []error {
	errs := make([]error, size)
	var ranks sync.WaitGroup
	for rank := range size {
		ranks.Go(func() { errs[rank] = f(rank) })
	}
	ranks.Wait()
	return errs
}

// each runs f on every rank, and requires success.
func each(t testing.TB, comms []*Comm, f func(c *Comm) error) {
	t.Helper()
	if err := errors.Join(parallel(len(comms), func(rank int) error {
		if err := f(comms[rank]); err != nil {
			comms[rank].Abort()
			return fmt.Errorf("rank %d of %d: %w", rank, len(comms), err)
		}
		return nil
	})...); err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err, kind error, words ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want %q", err, kind)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("%q is missing from: %v", word, err)
		}
	}
}

func typed(data []byte, t Type) Buffer {
	return HostMemory(unsafe.Pointer(unsafe.SliceData(data)), len(data)/t.Size(), t)
}

// repeated is so many bytes of a pattern, over and over.
func repeated(pattern []byte, size int) []byte {
	data := make([]byte, size)
	for filled := copy(data, pattern); filled < size; {
		filled += copy(data[filled:], data[:filled])
	}
	return data
}

func floats(count int) Buffer { return Slice(make([]float32, count)) }

func sum(b Buffer) *Call { return &Call{Kind: AllReduce, Send: b, Recv: b} }

func broadcast(b Buffer, root int) *Call { return &Call{Kind: Broadcast, Send: b, Recv: b, Root: root} }

func send(b Buffer, to, tag int) *Call { return &Call{Kind: Send, Send: b, Root: to, Tag: tag} }

func receive(b Buffer, from, tag int) *Call { return &Call{Kind: Recv, Recv: b, Root: from, Tag: tag} }

// doAll runs calls one after another.
func doAll(c *Comm, calls ...*Call) error {
	for _, call := range calls {
		if err := c.Do(ctx, call); err != nil {
			return err
		}
	}
	return nil
}

// doGroup runs calls together.
func doGroup(c *Comm, calls ...*Call) error {
	var g Group
	for _, call := range calls {
		if err := g.Add(c, call); err != nil {
			return err
		}
	}
	return g.Do(ctx)
}
