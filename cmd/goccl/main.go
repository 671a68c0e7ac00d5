package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"

	"goccl/core"
)

func main() {
	os.Exit(run())
}

func run() int {
	root := rootCommand()
	ctx := watchSignals(cleanupTimeOf(root, os.Args[1:]))
	err := root.ExecuteContext(ctx)
	switch {
	case err == nil:
		return 0
	case ctx.Err() != nil:
		return reportInterrupt()
	default:
		fmt.Fprintln(os.Stderr, "goccl:", strings.TrimPrefix(err.Error(), "goccl: "))
		if special := (exitStatus{}); errors.As(err, &special) {
			return special.status
		}
		return 1
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:               "goccl",
		Short:             "Collective communication on CPUs and GPUs",
		Version:           core.Version,
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{HiddenDefaultCmd: true},
	}
	root.SetVersionTemplate("goccl " + core.Version + "\n")
	root.AddCommand(runCommand(), benchCommand(), doctorCommand(), topoCommand(), planCommand(), statusCommand(), traceCommand(), serveCommand(), versionCommand())
	return root
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the release",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "goccl", core.Version)
			return err
		},
	}
}
