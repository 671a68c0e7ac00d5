package core

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"goccl/core/internal/bootstrap"
	"goccl/core/internal/config"
	"goccl/core/internal/control"
	"goccl/core/internal/control/idstore"
	"goccl/core/internal/member"
	"goccl/internal/handshake"
)

// memoryStore keeps all that was ever set in it, as a reader could have.
type memoryStore struct {
	mu      sync.Mutex
	values  map[string][]byte
	history [][]byte
	tamper  func(key string, value []byte) []byte // if set, it changes what Get returns
	broken  error
}

func newMemoryStore() *memoryStore { return &memoryStore{values: map[string][]byte{}} }

func (s *memoryStore) Set(key string, value []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[key] = value
	s.history = append(s.history, []byte(key), value)
	return s.broken
}

func (s *memoryStore) Get(key string) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, ok := s.values[key]
	if !ok || len(value) >= MaxStoreValue {
		return nil, fmt.Errorf("the key %s is missing, or its value is too long", key)
	}
	if s.tamper != nil {
		value = s.tamper(key, value)
	}
	return value, s.broken
}

func (s *memoryStore) Add(key string, amount int64) (int64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sum, _ := strconv.ParseInt(string(s.values[key]), 10, 64)
	s.values[key] = strconv.AppendInt(nil, sum+amount, 10)
	return sum + amount, s.broken
}

// meetInStore forms a communicator, checks that it works, and returns its id, which is the start of its secret's name.
func meetInStore(t *testing.T, store Store, size int) (name string) {
	t.Helper()
	if err := errors.Join(parallel(size, func(rank int) error {
		c, err := InitWithStore(ctx, store, rank, size, Config{Timeout: time.Minute})
		if err != nil {
			return err
		}
		if rank == 0 {
			name = c.members.ID
		}
		return errors.Join(c.Do(ctx, sum(floats(4))), c.Destroy())
	})...); err != nil {
		t.Fatal(err)
	}
	return name
}

// holdsSecret searches text, as it is and as hexadecimal, for the secret that has the name.
func holdsSecret(text []byte, name string) bool {
	decoded, _ := hex.AppendDecode(nil, text)
	for _, data := range [][]byte{text, decoded} {
		for ; len(data) >= len(handshake.Secret{}); data = data[1:] {
			if found := handshake.Secret(data).Name(); strings.HasPrefix(hex.EncodeToString(found[:]), name) {
				return true
			}
		}
	}
	return false
}

func TestAReaderOfTheStoreFindsNoSecret(t *testing.T) {
	t.Setenv("GOCCL_TOKEN", "")
	// First show that the search would find the secret of an id that was stored as it is.
	id, _ := NewUniqueID()
	c, err := Init(ctx, id, 0, 1, Config{})
	if err != nil || !holdsSecret(id[:], c.members.ID) || !holdsSecret(hex.AppendEncode(nil, id[:]), c.members.ID) {
		t.Fatal("the search finds nothing", err)
	}
	_ = c.Destroy()

	store := newMemoryStore()
	name := meetInStore(t, store, 3)
	if len(store.history) == 0 {
		t.Fatal("the store was not used")
	}
	for _, text := range store.history {
		if holdsSecret(text, name) {
			t.Errorf("the secret is in %q", text)
		}
	}
}

// withToken returns the settings of a stranger's process.
func withToken(t *testing.T, token config.Secret) config.Settings {
	settings := defaultSettings(t)
	settings.Token = token
	settings.TLS = handshake.EncryptNone // other socket settings give it a listener of its own, as another process has
	return settings
}

func TestAWriterOfTheStoreCannotJoinWithoutTheToken(t *testing.T) {
	t.Setenv("GOCCL_TOKEN", "open sesame")
	store := newMemoryStore()
	if err := errors.Join(parallel(2, func(rank int) error {
		if rank == 1 {
			// The writer is answered like any rank, and so has the id.
			id, err := idstore.Fetch(ctx, store)
			if err != nil {
				return err
			}
			for _, token := range []config.Secret{"", "a guess"} {
				_, err = initWith(UniqueID(id), 1, 2, Config{}, withToken(t, token))
				if !errors.Is(err, ErrInvalidUsage) || !strings.Contains(err.Error(), "GOCCL_TOKEN") {
					t.Errorf("with the token %q the writer got: %v", string(token), err)
				}
			}
		}
		c, err := InitWithStore(ctx, store, rank, 2, Config{})
		if err != nil {
			return err
		}
		return c.Destroy()
	})...); err != nil {
		t.Fatal(err)
	}
}

func TestAWriterOfTheStoreCannotPoseAsRankZero(t *testing.T) {
	t.Setenv("GOCCL_TOKEN", "open sesame")
	for _, token := range []config.Secret{"", "a guess"} {
		store := newMemoryStore()
		posing, stop := context.WithCancel(ctx)
		errs := parallel(2, func(rank int) (err error) {
			if rank == 0 {
				settings := withToken(t, token)
				err = bootstrap.FromStore(posing, store, 0, 2, &settings, func(id control.ID, rank, size int) error {
					_, err := realPlatform().init(posing, UniqueID(id), rank, size, Config{}, &settings, member.Lineage{})
					return err
				})
			} else {
				_, err = InitWithStore(ctx, store, 1, 2, Config{})
				stop()
			}
			return err
		})
		stop()
		wantError(t, errs[0], ErrAborted)
		wantError(t, errs[1], ErrInvalidUsage, "GOCCL_TOKEN")
	}
	control.CloseIdle(0) // the failed rendezvous would be remembered for latecomers
}

// This is what the drop-in relies on, since its clients store the id as it is.
func TestWithATokenAnIDDoesNotHoldTheSecret(t *testing.T) {
	t.Setenv("GOCCL_TOKEN", "open sesame")
	id, _ := NewUniqueID()
	c, err := Init(ctx, id, 0, 1, Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Destroy() //nolint:errcheck // it has made no call
	if holdsSecret(id[:], c.members.ID) {
		t.Error("it does")
	}
}

func TestAStoreServesOneCommunicatorAfterAnother(t *testing.T) {
	store := newMemoryStore()
	// One rank died after it had drawn a ticket, and another posted something that is no key.
	_, _ = store.Add("goccl/v2/drawn", 2)
	_ = store.Set("goccl/v2/2/request", []byte("not a key"))
	_, _ = store.Add("goccl/v2/2/state", 1)
	const rounds = 20
	if err := errors.Join(parallel(3, func(rank int) error {
		for range rounds { // no rank waits for the others to finish the last one
			c, err := InitWithStore(ctx, store, rank, 3, Config{})
			if err != nil {
				return err
			}
			defer c.Destroy() //nolint:errcheck // it has made no call
		}
		return nil
	})...); err != nil {
		t.Fatal(err)
	}
}

func TestABadStoreIsNamed(t *testing.T) {
	store := newMemoryStore()
	store.broken = errors.New("the disk is full")
	for rank := range 2 {
		_, err := InitWithStore(ctx, store, rank, 2, Config{})
		wantError(t, err, ErrSystem, "store", "the disk is full")
	}
	_, err := InitWithStore(ctx, store, 2, 2, Config{})
	wantError(t, err, ErrInvalidArgument, "no rank 2")
	_, err = InitWithStore(ctx, newMemoryStore(), 1, 2, Config{InitTimeout: 50 * time.Millisecond})
	wantError(t, err, ErrTimeout, "rank 0 did not join")

	store = newMemoryStore()
	store.tamper = func(key string, value []byte) []byte {
		if strings.HasSuffix(key, "/answer") {
			return bytes.Repeat([]byte("0"), len(value))
		}
		return value
	}
	waiting, stop := context.WithCancel(ctx)
	errs := parallel(2, func(rank int) error {
		defer stop()
		_, err := InitWithStore(waiting, store, rank, 2, Config{})
		return err
	})
	stop()
	wantError(t, errs[1], ErrSystem, "something else has written")
	control.CloseIdle(0)
}
