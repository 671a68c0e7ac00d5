package network_test

import (
	"bufio"
	"bytes"
	"encoding/hex"
	"flag"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"goccl/internal/handshake"
	"goccl/internal/netns"
	"goccl/transport"
	"goccl/transport/linktest"
	"goccl/transport/tcp"
)

var costGigabytes = flag.Float64("gigabytes", 0.1, "how much TestCostOfProtection sends in each round")

// TestCostOfProtection reports the CPU time that each end of one TCP link takes, the kernel's share included. The ends
// sleep whenever they must wait, so the figures are work alone. `make bench-encryption` runs it at full size.
func TestCostOfProtection(t *testing.T) {
	const rounds = 3
	frames := int(*costGigabytes * 1e9 / transport.SlotSize)
	h := simulate(t, netns.Config{Hosts: 2, NoIPv6: true})
	t.Logf("%-26s %s", "CPU seconds per GB", "sender  receiver    GB/s")
	for _, c := range []struct {
		name       string
		encryption handshake.Encryption
		receiver   *netns.Host
	}{
		{"plain, on loopback", handshake.EncryptRemote, h[0]},
		{"checksums (GOCCL_TLS=0)", handshake.EncryptNone, h[1]},
		{"TLS (the default)", handshake.EncryptRemote, h[1]},
	} {
		var sending, receiving, speeds []float64
		for range rounds {
			start := func(host *netns.Host, sends bool) *process {
				return launch(t, host, []string{fmt.Sprint("GOCCL_TEST_LINK_END=", sends, frames, c.encryption)}, os.Args[0])
			}
			sender, receiver := start(h[0], true), start(c.receiver, false)
			fmt.Fprintln(sender.input, receiver.expect(t, "address"))
			fmt.Fprintln(receiver.input, sender.expect(t, "address"))
			var senderCPU, receiverCPU, elapsed float64
			_, err := fmt.Sscan(sender.expect(t, "done"), &senderCPU)
			must(t, err)
			_, err = fmt.Sscan(receiver.expect(t, "done"), &receiverCPU, &elapsed)
			must(t, err)
			gigabytes := float64(frames) * transport.SlotSize / 1e9
			sending = append(sending, senderCPU/gigabytes)
			receiving = append(receiving, receiverCPU/gigabytes)
			speeds = append(speeds, gigabytes/elapsed)
		}
		t.Logf("%-26s %6.3f  %8.3f  %6.2f", c.name, median(sending), median(receiving), median(speeds))
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// linkEnd is a process of TestCostOfProtection.
type linkEnd struct {
	network  *tcp.Network
	link     transport.Remote
	doorbell linktest.Doorbell
	tensor   []byte // what a sender sends from, again and again; larger than a core's own caches
}

func runLinkEnd(role string) (err error) {
	var (
		sends   bool
		frames  int
		options = tcp.Options{Streams: 1}
		e       linkEnd
	)
	if _, err := fmt.Sscan(role, &sends, &frames, &options.TLS); err != nil {
		return err
	}
	if e.network, err = tcp.Open(&e.doorbell, options); err != nil {
		return err
	}
	defer e.network.Close()
	if err := e.connect(); err != nil {
		return err
	}
	move := e.receive
	if sends {
		move, e.tensor = e.send, bytes.Repeat([]byte{1}, 256*transport.SlotSize)
	}
	if err := move(0); err != nil { // the first frame connects the link
		return err
	}
	start, before := time.Now(), cpuSeconds()
	for number := 1; number <= frames && err == nil; number++ {
		err = move(number)
	}
	if err == nil {
		err = e.await(func() bool { return e.link.Pending() == 0 })
	}
	if err == nil {
		fmt.Println("done", cpuSeconds()-before, time.Since(start).Seconds())
	}
	return err
}

func (e *linkEnd) connect() error {
	secret := handshake.Secret{1}
	e.network.Admit(secret)
	fmt.Printf("address %x\n", e.network.Address())
	input := bufio.NewScanner(os.Stdin)
	input.Scan()
	peer, err := hex.DecodeString(input.Text())
	if err == nil {
		e.link, err = e.network.Connect(peer, secret.Name())
	}
	return err
}

func (e *linkEnd) send(number int) error {
	payload := e.tensor[number*transport.SlotSize%len(e.tensor):][:transport.SlotSize]
	payload[len(payload)-1] = byte(number)
	return e.await(func() bool {
		slot, ok := e.link.Reserve(len(payload))
		if !ok { // The acknowledgements that make room come only to a user who receives.
			e.link.Receive(new(transport.Frame))
			slot, ok = e.link.Reserve(len(payload))
		}
		if ok {
			e.link.SendFrom(transport.Header{uint64(number)}, slot, unsafe.Pointer(&payload[0]), len(payload))
		}
		return ok
	})
}

func (e *linkEnd) receive(number int) error {
	var f transport.Frame
	if err := e.await(func() bool { return e.link.Receive(&f) }); err != nil {
		return err
	}
	defer e.link.Release(f.Slot)
	if last := *(*byte)(unsafe.Add(f.Payload(), f.Len-1)); f.Header[0] != uint64(number) || last != byte(number) {
		return fmt.Errorf("frame %d came as %d, and ends with %d", number, f.Header[0], last)
	}
	return nil
}

func (e *linkEnd) await(ready func() bool) error {
	for !ready() {
		armed := e.doorbell.Arm()
		if ready() {
			break
		}
		if err := e.link.Err(); err != nil {
			return err
		}
		e.network.Watch()
		e.doorbell.Wait(armed, time.Second)
	}
	return nil
}

func cpuSeconds() float64 {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // every Linux has it
	return float64(used.Nano()) / 1e9
}
