package config

import (
	"strings"

	"github.com/pkg/errors"
)

// The settings of a restore.
const (
	RestoreFile    = "NCCL_CHECKPOINT_KVS_PATH"
	RestoreTimeout = "NCCL_CHECKPOINT_KVS_TIMEOUT"
)

// RestoreAddress reads the address at which restored ranks meet. It is empty if no file is named.
func (s *Settings) RestoreAddress() (string, error) {
	if s.RestoreFile == "" {
		return "", nil
	}
	text, err := ReadText(s.RestoreFile)
	if err != nil {
		return "", err
	}
	for line := range strings.SplitSeq(text, "\n") {
		line = trim(line)
		if line != "" && line[0] != '#' {
			return unquote(trim(uncommented(line))), nil
		}
	}
	return "", errors.New("the file is empty; write the host:port of a Redis in it")
}
