package core

import (
	"context"

	"goccl/core/internal/config"
	"goccl/core/internal/control"
)

// ContactLength is the length of every contact.
const ContactLength = control.ContactLength

// NewContact returns ASCII text that holds this process's addresses and a new public key. It serves one call of
// [InitWithContacts] in this process. Unlike a [UniqueID] it is no secret.
func NewContact() (string, error) {
	settings, err := config.Load()
	if err != nil {
		return "", err
	}
	return control.NewContact(settings)
}

// InitWithContacts is [Init] for ranks that each made a contact, and were all given the same list of them, in the order of
// their ranks. Someone who reads the list cannot join. If the ranks have a GOCCL_TOKEN, neither can someone who changes it.
func InitWithContacts(ctx context.Context, contacts []string, rank int, cfg Config) (*Comm, error) {
	settings, err := cfg.settings()
	if err != nil {
		return nil, err
	}
	if err := checkRank(rank, len(contacts)); err != nil {
		return nil, err
	}
	c, err := newComm(rank, len(contacts), cfg, settings)
	if err != nil {
		return nil, err
	}
	meeting, err := control.OpenContacts(ctx, contacts, rank, settings)
	if err != nil {
		return nil, err
	}
	defer meeting.Close()
	c.describeHost(&settings)
	if err := c.join(ctx, meeting, &settings); err != nil {
		return nil, err
	}
	return c, nil
}
