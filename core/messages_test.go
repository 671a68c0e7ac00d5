package core

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// Every rank sends to every rank, itself too, and asks for the tags in another order than they were sent in.
func TestRandomMessagesArrive(t *testing.T) {
	const n, tags, perTag = 3, 4, 3
	comms := connect(t, n)
	for round := range 6 {
		payload := func(from, to, tag, i int) []byte {
			rng := rand.New(rand.NewPCG(uint64(round), uint64(((from*n+to)*tags+tag)*perTag+i)))
			pattern := fmt.Append(nil, rng.Uint64())
			return repeated(pattern, rng.IntN(1<<rng.IntN(20)))
		}
		each(t, comms, func(c *Comm) error {
			var calls []*Call
			var got, want [][]byte
			for _, pick := range rand.New(rand.NewPCG(uint64(round), uint64(c.Rank()))).Perm(2 * n * tags) {
				peer, tag := pick/2%n, pick/2/n
				for i := range perTag {
					if pick%2 == 0 {
						calls = append(calls, send(Slice(payload(c.Rank(), peer, tag, i)), peer, tag))
						continue
					}
					want = append(want, payload(peer, c.Rank(), tag, i))
					got = append(got, make([]byte, len(want[len(want)-1])))
					calls = append(calls, receive(Slice(got[len(got)-1]), peer, tag))
				}
			}
			if err := doGroup(c, calls...); err != nil || slices.EqualFunc(got, want, bytes.Equal) {
				return err
			}
			return fmt.Errorf("wrong data in round %d", round)
		})
	}
	each(t, comms, (*Comm).Destroy)
}

func TestSmallSendsNeedNoReceiver(t *testing.T) {
	each(t, connect(t, 2), func(c *Comm) error {
		other, got := 1-c.Rank(), make([]byte, 1024)
		err := doAll(c, send(Slice(bytes.Repeat([]byte{byte(c.Rank() + 1)}, 1024)), other, 0), receive(Slice(got), other, 0))
		if err == nil && bytes.Count(got, []byte{byte(other + 1)}) != len(got) {
			return fmt.Errorf("got %v", got[:4])
		}
		return err
	})
}

// The last message is wanted first, behind more than the receiver will store.
func TestUnwantedMessagesDoNotBlockAWantedOne(t *testing.T) {
	const messages, size = 400, 1024
	each(t, connect(t, 2), func(c *Comm) error {
		var calls []*Call
		data := make([]int64, (messages+1)*size)
		for i := range messages + 1 {
			if block, tag := data[i*size:][:size], i/messages; c.Rank() == 0 {
				block[size-1] = int64(i)
				calls = append(calls, send(Slice(block), 1, tag))
			} else {
				calls = append(calls, receive(Slice(block), 0, tag))
			}
		}
		if c.Rank() == 0 {
			return doGroup(c, calls...)
		}
		err := doAll(c, append(calls[messages:], calls[:messages]...)...)
		for i := range messages + 1 {
			if got := data[i*size+size-1]; err == nil && got != int64(i) {
				return fmt.Errorf("message %d came as number %d", got, i)
			}
		}
		return err
	})
}

func TestReceiveFromAnyRank(t *testing.T) {
	for _, count := range []int{1, 100_000} {
		each(t, connect(t, 4), func(c *Comm) error {
			data := slices.Repeat([]int32{int32(c.Rank())}, count)
			if c.Rank() > 0 {
				return c.Do(ctx, send(Slice(data), 0, 5))
			}
			seen := map[int]bool{}
			for range 3 {
				work, err := c.Start(receive(Slice(data), AnyRank, 5))
				if err == nil {
					err = work.Wait(ctx)
				}
				if err != nil {
					return err
				}
				if seen[work.Source()] || int(data[count-1]) != work.Source() {
					return fmt.Errorf("rank %d's data came from rank %d", data[count-1], work.Source())
				}
				seen[work.Source()] = true
			}
			return nil
		})
	}
}

// The waiting collective polls the link, and so is the one to take in the message.
func TestAMessageBehindAWaitingCollective(t *testing.T) {
	each(t, connect(t, 2), func(c *Comm) error {
		for i := range 50 {
			var err error
			if c.Rank() == 0 {
				work, _ := c.Start(sum(floats(4)))
				err = errors.Join(doAll(c, receive(floats(4), 1, 0), send(floats(4), 1, 0)), work.Wait(ctx))
			} else {
				time.Sleep(time.Duration(i) * 40 * time.Microsecond)
				err = doAll(c, send(floats(4), 0, 0), receive(floats(4), 0, 0), sum(floats(4)))
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
