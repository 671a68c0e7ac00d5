package control

import (
	"crypto/rand"
	"encoding/binary"
	"hash/crc32"

	"goccl/core/internal/config"
	"goccl/core/internal/fault"
	"goccl/internal/handshake"
)

// ID names a communicator that is about to form: a magic word, a version, a secret, the endpoint of its rendezvous,
// and a checksum. Whoever has it can join, unless it was made with GOCCL_TOKEN set: then joining takes the token too.
type ID [128]byte

const (
	idMagic = "goccl"

	// The formats.
	plainVersion   = 1 // its 32 random bytes are the secret
	servedVersion  = 2 // it holds no secret: a hash of a job's name, and a server's address as text
	tokenVersion   = 3 // the secret follows from its random bytes and GOCCL_TOKEN
	contactVersion = 4 // not an id that can be joined: it holds a public key

	versionAt  = len(idMagic)
	secretAt   = versionAt + 1
	endpointAt = secretAt + len(handshake.Secret{})
	serverAt   = secretAt + jobNameSize
	checksumAt = len(ID{}) - crc32.Size
)

// NewID returns a new id and serves its rendezvous from this process, which need not be one of the ranks.
func NewID(settings config.Settings) (ID, error) { return thisProcess.newID(settings) }

func (p *process) newID(settings config.Settings) (id ID, err error) {
	var random handshake.Secret
	_, _ = rand.Read(random[:]) // documented never to fail
	version := byte(plainVersion)
	if settings.Token != "" {
		version = tokenVersion
	}
	secret := secretOf(random, settings.Token)
	err = p.withNode(settings, func(n *node) {
		n.host(n.job(secret), settings.InitTimeout)
		id = makeID(version, random, n.self)
	})
	return id, err
}

func makeID(version byte, random handshake.Secret, at endpoint) (id ID) {
	copy(id[:], idMagic)
	id[versionAt] = version
	copy(id[secretAt:], random[:])
	copy(id[endpointAt:], at.marshal(checksumAt-endpointAt))
	return id.sealed()
}

func (id ID) sealed() ID {
	binary.BigEndian.PutUint32(id[checksumAt:], crc32.ChecksumIEEE(id[:checksumAt]))
	return id
}

func (id ID) random() handshake.Secret { return handshake.Secret(id[secretAt:]) }

// secretOf returns what the connections of an id's communicator must prove.
func secretOf(random handshake.Secret, token config.Secret) handshake.Secret {
	if token == "" {
		return random
	}
	return TokenKey(token).Derive("id", random[:])
}

// checkToken explains why a rank cannot join an id's communicator, as far as the id shows that.
func (id ID) checkToken(token config.Secret) error {
	const advice = "Give every rank, and the process that makes the id, the same GOCCL_TOKEN."
	switch {
	case id[versionAt] == tokenVersion && token == "":
		return fault.New(fault.InvalidUsage, "the unique id was made with GOCCL_TOKEN set, but this rank has none. "+advice)
	case id[versionAt] == plainVersion && token != "":
		return fault.New(fault.InvalidUsage, "this rank has a GOCCL_TOKEN, but the unique id was made without one, "+
			"so it could be anyone's. "+advice)
	}
	return nil
}

// Check returns an InvalidArgument error unless id came from a NewID that this version can talk to.
func (id ID) Check() error {
	switch {
	case string(id[:versionAt]) != idMagic:
		return fault.New(fault.InvalidArgument,
			"the unique id was not made by goccl; make it on one rank and give all %d bytes to the others", len(id))
	case id[versionAt] < plainVersion || id[versionAt] > tokenVersion:
		return fault.New(fault.InvalidArgument,
			"the unique id has format %d, but this goccl reads formats up to %d; run one version of goccl on every rank",
			id[versionAt], tokenVersion)
	case binary.BigEndian.Uint32(id[checksumAt:]) != crc32.ChecksumIEEE(id[:checksumAt]):
		return fault.New(fault.InvalidArgument,
			"the unique id is damaged; copy all %d bytes of it, zero bytes included", len(id))
	}
	return nil
}

func (id ID) endpoint() endpoint {
	e, _ := parseEndpoint(id[endpointAt:checksumAt]) // long enough by construction
	return e
}
