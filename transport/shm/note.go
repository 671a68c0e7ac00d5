package shm

// A note is a short message that can carry shared memory. Unlike a frame on a link, it arrives though nobody polls. GPUs use notes to
// set up their connections.

import (
	"context"
	"encoding/binary"
	"io"
	"net"

	"golang.org/x/sys/unix"

	"goccl/internal/fork"
	"goccl/internal/handshake"
)

const maxNote = 64 << 10

// noteHead precedes a note's text.
type noteHead struct{ Length, Files uint32 }

// ListenForNotes calls deliver for each note from a peer that knows secret, until stop is called. It must not block, and it owns the
// memory, which may be nil.
func (e *Endpoint) ListenForNotes(secret handshake.Secret, deliver func(note []byte, memory Memory)) (stop func()) {
	e.listeners.Store(secret.Name(), deliver)
	remove := e.keys.Add(secret)
	return func() {
		remove()
		e.listeners.Delete(secret.Name())
	}
}

// SendNote returns once the peer has the note, and has mapped the whole of the file, if there is one.
func (e *Endpoint) SendNote(ctx context.Context, to Address, secret handshake.Secret, note []byte, file ...fork.File) error {
	body, _ := binary.Append(nil, binary.LittleEndian, noteHead{uint32(len(note)), uint32(len(file))}) // its size is fixed
	answer, err := e.exchange(ctx, to, secret, offersNote, append(body, note...), file...)
	answer.close()
	return err
}

// takeNote answers only once the note is delivered.
func (e *Endpoint) takeNote(conn *net.UnixConn, o offer, name handshake.Name) {
	var head noteHead
	if binary.Read(conn, binary.LittleEndian, &head) != nil || head.Length > maxNote || int(head.Files) != len(o.files) {
		return
	}
	note := make([]byte, head.Length)
	_, err := io.ReadFull(conn, note)
	deliver, listening := e.listeners.Load(name)
	if err != nil || !listening {
		return
	}
	var memory Memory
	if len(o.files) > 0 {
		if memory, err = attachWhole(o.files[0]); err != nil {
			return
		}
	}
	deliver.(func([]byte, Memory))(note, memory)
	_ = e.write(conn, offersNote) // without it the sender fails, and reports that
}

func attachWhole(file fork.File) (Memory, error) {
	size, err := unix.Seek(file.FD, 0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	return attach(file, int(size))
}
