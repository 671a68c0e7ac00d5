package bench

// This file runs the reducing servers that --reducers asks for, each on a simulated host of its own.

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/pkg/errors"
)

const maxReducers = 32

func (s *sweep) checkReducers() error {
	switch {
	case s.Reducers < 0 || s.Reducers > maxReducers:
		return errors.Errorf("--reducers %d: want 0 to %d", s.Reducers, maxReducers)
	case s.Reducers > 0 && (s.Link == "" || s.Sites != 0):
		return errors.New("--reducers needs --link, and no --sites")
	}
	return nil
}

// startReducers returns the settings with which ranks use them. Closing the network ends them.
func (h hosts) startReducers(directory string, stderr io.Writer) (env []string, err error) {
	if h.network == nil || len(h.network.Hosts) == h.count {
		return nil, nil
	}
	token := "GOCCL_TOKEN=" + rand.Text()
	var addresses []string
	for _, host := range h.network.Hosts[h.count:] {
		address := fmt.Sprint(host.IPv4, ":29550")
		server := exec.Command(filepath.Join(directory, "goccl"), "serve", "--reduce", "--listen", address)
		server.Env, server.Stderr = append(os.Environ(), token), stderr
		output, err := server.StdoutPipe()
		if err == nil {
			err = host.Start(server)
		}
		if err == nil {
			_, err = bufio.NewReader(output).ReadString('\n') // It says that it listens.
			go func() { _ = server.Wait() }()
		}
		if err != nil {
			return nil, errors.Wrap(err, "start a reducing server")
		}
		addresses = append(addresses, address)
	}
	return []string{token, "GOCCL_REDUCERS=" + strings.Join(addresses, ",")}, nil
}
