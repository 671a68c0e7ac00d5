package control

import (
	"crypto/pbkdf2"
	"crypto/sha256"
	"sync"

	"goccl/core/internal/config"
	"goccl/internal/handshake"
)

// tokenKeys maps each GOCCL_TOKEN that the process has used to a function that returns its key.
var tokenKeys sync.Map

// TokenKey is the secret that a GOCCL_TOKEN stands for. Anyone can compute that of the empty token.
func TokenKey(token config.Secret) handshake.Secret {
	key, _ := tokenKeys.LoadOrStore(token, sync.OnceValue(func() handshake.Secret { return stretch(token) }))
	return key.(func() handshake.Secret)()
}

// stretch is slow, so that someone who overhears a handshake cannot try many tokens against it.
func stretch(token config.Secret) handshake.Secret {
	rounds := 100_000
	if token == "" {
		rounds = 1
	}
	key, _ := pbkdf2.Key(sha256.New, string(token), []byte("goccl token, version 1"), rounds, len(handshake.Secret{}))
	return handshake.Secret(key)
}
