package netns

import (
	"encoding/binary"
	"os"
)

// Segment is the part of a TCP connection that one frame carries.
type Segment struct {
	From, To uint16 // ports
	Payload  []byte
}

// Tamper lets change alter the TCP payloads that reach the host, until the network is closed. The host does not
// notice, as if the damage had left TCP's checksum right: a virtual cable carries only a note that the checksum is good.
// change runs on one goroutine, and must not keep a payload. Call Tamper once for a host, and not together with Cut or
// Impair.
func (h *Host) Tamper(change func(Segment)) error {
	hostSide, bridgeSide, err := h.splice()
	if err != nil {
		return err
	}
	go eachFrame(hostSide, func(frame []byte) { forward(bridgeSide, frame) })
	go eachFrame(bridgeSide, func(frame []byte) {
		if segment := segmentOf(frame); len(segment.Payload) > 0 {
			change(segment)
		}
		forward(hostSide, frame)
	})
	return nil
}

// forward drops the frame if the queue is full, as a switch would.
func forward(to *os.File, frame []byte) { _, _ = to.Write(frame) }

// segmentOf returns the zero Segment unless the frame is TCP.
func segmentOf(f frame) Segment {
	header, payload, ok := f.tcp()
	if !ok {
		return Segment{}
	}
	return Segment{From: binary.BigEndian.Uint16(f[header:]), To: binary.BigEndian.Uint16(f[header+2:]), Payload: f[payload:]}
}
