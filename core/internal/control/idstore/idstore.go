package idstore

import (
	"context"
	"crypto/ecdh"
	"crypto/hpke"
	"encoding/hex"
	"strconv"
	"time"

	"goccl/core/internal/fault"
)

// Store is a key-value store that all ranks share. Values are ASCII text.
type Store interface {
	Set(key string, value []byte) error
	// Get is called only for keys that have been set.
	Get(key string) ([]byte, error)
	// Add atomically adds to a counter, which starts at 0, and returns its new value.
	Add(key string, amount int64) (int64, error)
}

// MaxValue is more than the length of any value that this package stores.
const MaxValue = 1024

const (
	prefix = "goccl/v2/"

	// drawnKey counts the tickets that have been drawn. They are numbered from 1.
	drawnKey = prefix + "drawn"
	// settledKey holds a number up to which all tickets have been answered, so that a later rank 0 can skip them.
	settledKey = prefix + "settled"
)

// ticket names one request for the id.
type ticket int64

func (t ticket) key(part string) string { return prefix + strconv.FormatInt(int64(t), 10) + "/" + part }
func (t ticket) requestKey() string     { return t.key("request") }
func (t ticket) answerKey() string      { return t.key("answer") }

// stateKey is a counter. It is raised after the request has been set, and again after the answer has.
func (t ticket) stateKey() string { return t.key("state") }

// The values of a ticket's state.
const requested, answered = 1, 2

const hpkeInfo = "goccl unique id"

func kem() hpke.KEM { return hpke.DHKEM(ecdh.X25519()) }

// Fetch draws a ticket and returns the id that rank 0 answers with. If ctx ends first, it returns ctx.Err().
func Fetch(ctx context.Context, store Store) ([]byte, error) {
	key, err := kem().GenerateKey()
	if err != nil {
		return nil, fault.Wrap(fault.System, err, "cannot make a key")
	}
	t, err := request(store, key.PublicKey())
	if err != nil {
		return nil, storeFailed(err)
	}
	for start := time.Now(); ; {
		state, err := store.Add(t.stateKey(), 0)
		if err != nil {
			return nil, storeFailed(err)
		}
		if state >= answered {
			return readAnswer(store, t, key)
		}
		if !pause(ctx, start, 50*time.Millisecond) {
			return nil, ctx.Err()
		}
	}
}

func request(store Store, key hpke.PublicKey) (ticket, error) {
	drawn, err := store.Add(drawnKey, 1)
	if err != nil {
		return 0, err
	}
	t := ticket(drawn)
	if err := store.Set(t.requestKey(), hex.AppendEncode(nil, key.Bytes())); err != nil {
		return 0, err
	}
	_, err = store.Add(t.stateKey(), 1)
	return t, err
}

func readAnswer(store Store, t ticket, key hpke.PrivateKey) ([]byte, error) {
	text, err := store.Get(t.answerKey())
	if err != nil {
		return nil, storeFailed(err)
	}
	sealed, _ := hex.AppendDecode(nil, text) // what is not hexadecimal will not open either
	id, err := hpke.Open(key, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(hpkeInfo), sealed)
	if err != nil {
		return nil, fault.New(fault.System, "the store's key %s does not hold rank 0's answer to this rank; "+
			"something else has written to the store", t.answerKey())
	}
	return id, nil
}

// Server is rank 0's side.
type Server struct {
	store   Store
	settled ticket   // all up to this one have been answered
	seen    ticket   // the last that is known to have been drawn
	open    []ticket // those between the two that have no answer yet, in order
}

// NewServer reads the store once, so that one which does not work is reported before rank 0 waits for anyone.
func NewServer(store Store) (*Server, error) {
	settled, err := store.Add(settledKey, 0)
	if err != nil {
		return nil, storeFailed(err)
	}
	return &Server{store: store, settled: ticket(settled), seen: ticket(settled)}, nil
}

// Serve answers tickets with the id, until ctx ends or the store fails.
func (s *Server) Serve(ctx context.Context, id []byte) error {
	for start := time.Now(); ; {
		if err := s.answerOpenTickets(ctx, id); err != nil {
			return storeFailed(err)
		}
		if !pause(ctx, start, 10*time.Millisecond) {
			return nil
		}
	}
}

// maxOpen bounds the memory that a counter with a wild value can cost.
const maxOpen = 1 << 17

func (s *Server) answerOpenTickets(ctx context.Context, id []byte) error {
	drawn, err := s.store.Add(drawnKey, 0)
	if err != nil {
		return err
	}
	for s.seen < ticket(drawn) && len(s.open) < maxOpen {
		s.seen++
		s.open = append(s.open, s.seen)
	}
	// A rank may die between drawing its ticket and posting its request, so one ticket must not hold up the next.
	var stillOpen []ticket
	for _, t := range s.open {
		done := false
		if ctx.Err() == nil {
			if done, err = s.answer(t, id); err != nil {
				return err
			}
		}
		if !done {
			stillOpen = append(stillOpen, t)
		}
	}
	s.open = stillOpen

	settled := s.seen
	if len(s.open) > 0 {
		settled = s.open[0] - 1
	}
	if settled > s.settled {
		_, err = s.store.Add(settledKey, int64(settled-s.settled))
		s.settled = settled
	}
	return err
}

// answer reports whether the ticket has an answer now. It has none if its request has not been posted yet.
func (s *Server) answer(t ticket, id []byte) (bool, error) {
	state, err := s.store.Add(t.stateKey(), 0)
	if err != nil || state != requested {
		return state >= answered, err
	}
	request, err := s.store.Get(t.requestKey())
	if err != nil {
		return false, err
	}
	if err := s.store.Set(t.answerKey(), seal(id, request)); err != nil {
		return false, err
	}
	_, err = s.store.Add(t.stateKey(), 1)
	return true, err
}

// seal encrypts the id to the key in a request. A request that holds no key gets an answer that its writer cannot open.
func seal(id, request []byte) []byte {
	refusal := []byte("refused")
	keyBytes, _ := hex.AppendDecode(nil, request) // what is not hexadecimal is too short for a key
	key, err := kem().NewPublicKey(keyBytes)
	if err != nil {
		return refusal
	}
	sealed, err := hpke.Seal(key, hpke.HKDFSHA256(), hpke.AES256GCM(), []byte(hpkeInfo), id)
	if err != nil {
		return refusal
	}
	return hex.AppendEncode(nil, sealed)
}

// pause paces a poll that began at start: promptly at first, then less and less often. It returns false if ctx has ended.
func pause(ctx context.Context, start time.Time, longest time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(min(max(time.Since(start)/16, 100*time.Microsecond), longest)):
		return true
	}
}

func storeFailed(err error) error {
	return fault.Wrap(fault.System, err, "the store in which the ranks meet has failed")
}
