package main

import (
	"cmp"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"goccl/core/server"
)

const loopback, defaultPort = "127.0.0.1", "29550"

func serveCommand() *cobra.Command {
	var address string
	var reduces bool
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run a place for the ranks of many jobs to meet",
		Long: "Ranks find it through init_method=\"goccl://HOST:PORT/JOB\" or NCCL_COMM_ID=HOST:PORT. Beyond loopback it\n" +
			"needs GOCCL_TOKEN, and so do they. With no token it admits only its own user.\n" +
			"The same port has gRPC health and reflection, and /metrics.",
		Example: "  goccl serve\n  GOCCL_TOKEN=... goccl serve --listen 0.0.0.0:29550",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var options []server.Option
			if reduces {
				options = append(options, server.Reduce)
			}
			return server.Run(cmd.Context(), completeAddress(address), func(at net.Addr) {
				fmt.Fprintln(cmd.OutOrStdout(), "listening on", at)
			}, options...)
		},
	}
	command.Flags().StringVar(&address, "listen", loopback+":"+defaultPort,
		"the `address`; with no host it is on loopback, and port 0 is any free one")
	command.Flags().BoolVar(&reduces, "reduce", false, "also sum the all-reduces of jobs that name this server in GOCCL_REDUCERS")
	return command
}

// completeAddress turns a host, a port or both into host:port, with the defaults for what is missing.
func completeAddress(text string) string {
	text = strings.TrimSpace(text)
	host, port, err := net.SplitHostPort(text)
	if _, notPort := strconv.Atoi(text); notPort == nil {
		port = text
	} else if err != nil {
		host = strings.Trim(text, "[]")
	}
	return net.JoinHostPort(cmp.Or(host, loopback), cmp.Or(port, defaultPort))
}
