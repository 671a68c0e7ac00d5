package control

// Contacts let ranks form a communicator from texts that need not be kept secret. Each rank makes a contact, which holds an
// X25519 public key and its address, and all ranks are given the same list of them. Rank 0 draws the communicator's secret.
// Each other rank shares a pair secret with rank 0, which follows from their two keys and GOCCL_TOKEN. It proves that over a
// connection, and is told the communicator's secret in return.

import (
	"cmp"
	"context"
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"math"
	"time"

	"github.com/pkg/errors"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"goccl/core/internal/config"
	"goccl/core/internal/control/wire"
	"goccl/core/internal/fault"
	"goccl/internal/clock"
	"goccl/internal/handshake"
)

// ContactLength is the length of a contact's text. That is an ID in hexadecimal, with the public key in place of the secret.
const ContactLength = 2 * len(ID{})

// ownContact is what a process keeps for a contact that it made, until the contact's rendezvous is forgotten.
type ownContact struct {
	public ID
	key    *ecdh.PrivateKey
	pairs  []*pair // set if it is rank 0's and is in use
}

// pair is rank 0's record of another rank that may ask for the communicator's secret.
type pair struct {
	secret handshake.Secret
	job    *job
	revoke func()
}

// NewContact returns a contact of this process, which serves one call of OpenContacts.
func NewContact(settings config.Settings) (string, error) { return thisProcess.newContact(settings) }

func (p *process) newContact(settings config.Settings) (string, error) {
	key, err := ecdh.X25519().GenerateKey(nil)
	if err != nil {
		return "", fault.Wrap(fault.System, err, "cannot make a key")
	}
	var secret handshake.Secret
	_, _ = rand.Read(secret[:]) // documented never to fail
	own := &ownContact{key: key}
	err = p.withNode(settings, func(n *node) {
		own.public = makeID(contactVersion, handshake.Secret(key.PublicKey().Bytes()), n.self)
		j := n.job(secret)
		n.host(j, settings.InitTimeout)
		j.rendezvous.contact = own
		n.unusedContacts[own.public] = j
	})
	return hex.EncodeToString(own.public[:]), err
}

func parseContact(rank int, text string) (ID, error) {
	if data, err := hex.DecodeString(text); err == nil && len(data) == len(ID{}) {
		if id := ID(data); id[versionAt] == contactVersion && id == id.sealed() {
			return id, nil
		}
	}
	return ID{}, fault.New(fault.InvalidArgument, "rank %d's contact is damaged, or was not made by this release of goccl", rank)
}

// OpenContacts returns the rendezvous of the ranks that made these contacts, in this order. Any rank but 0 waits for rank 0.
func OpenContacts(ctx context.Context, contacts []string, rank int, settings config.Settings) (*Rendezvous, error) {
	return thisProcess.openContacts(ctx, contacts, rank, settings)
}

func (p *process) openContacts(ctx context.Context, contacts []string, rank int, settings config.Settings) (*Rendezvous, error) {
	all := make([]ID, len(contacts))
	for i, text := range contacts {
		var err error
		if all[i], err = parseContact(i, text); err != nil {
			return nil, err
		}
	}
	n, j, own := p.takeContact(all[rank])
	if own == nil {
		return nil, fault.New(fault.InvalidUsage,
			"rank %d's contact was not made by this process, or has been used already; make a new one for each communicator", rank)
	}
	discard := func() {
		n.locked(func() { n.forget(j) })
		n.awaitStopped()
	}
	m := &Rendezvous{at: all[0].endpoint()}
	var err error
	if rank == 0 {
		m.Secret = j.secret
		err = n.expectRanks(j, own, all[1:], settings.Token)
	} else {
		m.done = discard // not sooner, since the contact's own rendezvous keeps the node running
		m.Secret, err = n.fetchSecret(ctx, own, all[0], settings)
	}
	if err != nil {
		discard()
		return nil, err
	}
	return m, nil
}

// takeContact finds an unused contact of this process, and marks it as used. It returns nils if there is none.
func (p *process) takeContact(public ID) (n *node, j *job, own *ownContact) {
	for _, n = range p.allNodes() {
		n.locked(func() {
			j = n.unusedContacts[public]
			if j != nil {
				own = j.rendezvous.contact
				delete(n.unusedContacts, public)
			}
		})
		if own != nil {
			return n, j, own
		}
	}
	return nil, nil, nil
}

// pairSecret is the same for rank 0 and one other rank. The private key is that of one, and the contact that of the other.
func pairSecret(key *ecdh.PrivateKey, other ID, token config.Secret) (handshake.Secret, error) {
	theirs := other.random()
	public, err := ecdh.X25519().NewPublicKey(theirs[:])
	var shared []byte
	if err == nil {
		shared, err = key.ECDH(public)
	}
	if err != nil {
		return handshake.Secret{}, fault.Wrap(fault.InvalidArgument, err, "a contact holds no valid key")
	}
	salt := TokenKey(token)
	secret, _ := hkdf.Key(sha256.New, shared, salt[:], "goccl contacts, version 1", len(salt)) // it refuses only long keys
	return handshake.Secret(secret), nil
}

// mask hides a communicator's secret on a connection that may not be encrypted, and also brings it back. It is a one-time
// pad, since a pair secret serves one communicator.
func mask(secret, pairSecret handshake.Secret) handshake.Secret {
	pad := pairSecret.Derive("mask", nil)
	subtle.XORBytes(secret[:], secret[:], pad[:])
	return secret
}

// expectRanks lets the makers of the other contacts ask for j's secret, for as long as its rendezvous lasts.
func (n *node) expectRanks(j *job, own *ownContact, others []ID, token config.Secret) error {
	var pairs []*pair
	for _, other := range others {
		secret, err := pairSecret(own.key, other, token)
		if err != nil {
			return err
		}
		pairs = append(pairs, &pair{secret: secret, job: j})
	}
	n.locked(func() {
		if j.rendezvous == nil { // it has expired meanwhile, as Join will say
			return
		}
		own.pairs = pairs
		for _, p := range pairs {
			p.revoke = n.keys.Add(p.secret)
			n.pairs[p.secret.Name()] = p
		}
	})
	return nil
}

// dropContact is for the end of the contact's rendezvous. The caller holds the node's lock.
func (n *node) dropContact(own *ownContact) {
	delete(n.unusedContacts, own.public)
	for _, p := range own.pairs {
		p.revoke()
		delete(n.pairs, p.secret.Name())
	}
}

// GetSecret serves a rank that has proved a pair secret.
func (s service) GetSecret(ctx context.Context, _ *wire.SecretRequest) (answer *wire.MaskedSecret, err error) {
	n := s.node
	defer n.recoverPanic(&err)
	var p *pair
	n.locked(func() { p = n.pairs[callerOf(ctx).proved] })
	if p == nil {
		return nil, status.Error(codes.InvalidArgument, "expected a rank that is in the list of contacts")
	}
	masked := mask(p.job.secret, p.secret)
	return &wire.MaskedSecret{Secret: masked[:]}, nil
}

// fetchSecret asks rank 0 for the communicator's secret. Rank 0 refuses until it has the list too, so a refusal is not final.
func (n *node) fetchSecret(ctx context.Context, own *ownContact, first ID, settings config.Settings) (handshake.Secret, error) {
	shared, err := pairSecret(own.key, first, settings.Token)
	if err != nil {
		return handshake.Secret{}, err
	}
	routes := first.endpoint().routes(n.self.Address)
	if len(routes) == 0 {
		return handshake.Secret{}, fault.New(fault.System, "rank 0's contact was made on %s", describeRoutes(routes))
	}
	limited, cancel := clock.WithTimeout(ctx, cmp.Or(settings.InitTimeout, math.MaxInt64))
	defer cancel()
	for pause := time.Millisecond; ; pause = min(2*pause, pollInterval) {
		secret, err := n.askForSecret(limited, routes, shared)
		switch {
		case err == nil:
			return secret, nil
		case errors.Is(err, errNoListener):
			return secret, fault.New(fault.RankLost, "nothing serves rank 0's contact at %s: "+
				"its process has exited, or the contact has been used already", describeRoutes(routes))
		case sleep(limited, pause):
		case ctx.Err() != nil:
			return secret, interrupted(ctx.Err(), "waiting for rank 0")
		default:
			return secret, fault.New(fault.Timeout, "rank 0 did not admit this rank within %s at %s. Check that it has started "+
				"to join, with the same list and the same GOCCL_TOKEN.", seconds(settings.InitTimeout), describeRoutes(routes))
		}
	}
}

func (n *node) askForSecret(ctx context.Context, routes []route, shared handshake.Secret) (handshake.Secret, error) {
	c, err := n.dial(ctx, routes, dialing{secret: shared})
	if err != nil {
		return handshake.Secret{}, err
	}
	defer c.close()
	answer, err := wire.NewControlClient(c).GetSecret(ctx, new(wire.SecretRequest))
	if err != nil {
		return handshake.Secret{}, errors.WithStack(err)
	}
	var masked handshake.Secret
	copy(masked[:], answer.GetSecret())
	return mask(masked, shared), nil
}
