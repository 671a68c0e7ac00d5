package mesh

import (
	"context"

	"goccl/internal/fork"
	"goccl/transport/shm"
)

// ListenForNotes calls deliver for each note from a rank of this one's domain, until Close. It must come before the rendezvous.
// deliver must not block, and it unmaps the memory, which may be nil.
func (m *Mesh) ListenForNotes(deliver func(note, memory []byte)) {
	m.stopListening = m.endpoint.ListenForNotes(m.secret, func(note []byte, memory shm.Memory) { deliver(note, memory) })
}

// SendNote returns once a rank of this one's domain has the note, and has mapped the file, if there is one.
func (m *Mesh) SendNote(rank int, note []byte, file ...fork.File) error {
	ctx, cancel := m.ranks.UntilGone(context.Background(), rank)
	defer cancel()
	if err := m.endpoint.SendNote(ctx, m.addresses[rank], m.secret, note, file...); err != nil {
		return m.cannotShare(rank, err)
	}
	return nil
}
