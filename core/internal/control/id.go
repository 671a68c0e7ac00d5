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
// and a checksum. Whoever has it can join.
type ID [128]byte

const (
	idMagic = "goccl"

	// The formats. A served id holds no secret: a hash of a job's name, and a server's address as text.
	idVersion, servedVersion = 1, 2

	versionAt  = len(idMagic)
	secretAt   = versionAt + 1
	endpointAt = secretAt + len(handshake.Secret{})
	serverAt   = secretAt + jobNameSize
	checksumAt = len(ID{}) - crc32.Size
)

// NewID returns a new id and serves its rendezvous from this process, which need not be one of the ranks.
func NewID(settings config.Settings) (ID, error) { return thisProcess.newID(settings) }

func (p *process) newID(settings config.Settings) (id ID, err error) {
	var secret handshake.Secret
	_, _ = rand.Read(secret[:]) // documented never to fail
	err = p.withNode(settings, func(n *node) {
		n.host(n.job(secret), settings.InitTimeout)
		id = makeID(secret, n.self)
	})
	return id, err
}

func makeID(secret handshake.Secret, at endpoint) (id ID) {
	copy(id[:], idMagic)
	id[versionAt] = idVersion
	copy(id[secretAt:], secret[:])
	copy(id[endpointAt:], at.marshal(checksumAt-endpointAt))
	return id.sealed()
}

func (id ID) sealed() ID {
	binary.BigEndian.PutUint32(id[checksumAt:], crc32.ChecksumIEEE(id[:checksumAt]))
	return id
}

// Secret returns what the communicator's connections must prove.
func (id ID) Secret() handshake.Secret { return handshake.Secret(id[secretAt:]) }

// Check returns an InvalidArgument error unless id came from a NewID that this version can talk to.
func (id ID) Check() error {
	switch {
	case string(id[:versionAt]) != idMagic:
		return fault.New(fault.InvalidArgument,
			"the unique id was not made by goccl; make it on one rank and give all %d bytes to the others", len(id))
	case id[versionAt] != idVersion && id[versionAt] != servedVersion:
		return fault.New(fault.InvalidArgument,
			"the unique id has format %d, but this goccl reads formats up to %d; run one version of goccl on every rank",
			id[versionAt], servedVersion)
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
