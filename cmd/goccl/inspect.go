package main

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"goccl/cmd/goccl/internal/bench"
	"goccl/core/inspect"
)

// formatFlags adds a flag for each format, and returns a function that reports which one was chosen.
func formatFlags(command *cobra.Command, formats ...inspect.Format) func() inspect.Format {
	var names []string
	chosen := map[inspect.Format]*bool{}
	for _, format := range formats {
		flag := map[inspect.Format][2]string{
			inspect.JSON: {"json", "print one JSON document"}, inspect.DOT: {"dot", "print a graph for Graphviz"},
			inspect.XML: {"xml", "print a file for NCCL_TOPO_FILE"},
		}[format]
		name, usage := flag[0], flag[1]
		names = append(names, name)
		chosen[format] = command.Flags().Bool(name, false, usage)
	}
	command.MarkFlagsMutuallyExclusive(names...)
	return func() inspect.Format {
		for format, given := range chosen {
			if *given {
				return format
			}
		}
		return inspect.Text
	}
}

func topoCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "topo",
		Short: "Show how GPUs and network adapters are connected",
		Long: "Prints the matrix of `nvidia-smi topo -m`, and each GPU's nearest adapter. NCCL_TOPO_FILE is laid over what\n" +
			"is found on this machine.",
		Example: "  goccl topo\n  goccl topo --file cloud.xml --dot | dot -Tsvg >cloud.svg",
		Args:    cobra.NoArgs,
	}
	file := command.Flags().String("file", "", "describe this `XML` file alone, and not this machine")
	format := formatFlags(command, inspect.JSON, inspect.DOT, inspect.XML)
	command.RunE = func(cmd *cobra.Command, _ []string) error {
		return inspect.Topology(cmd.OutOrStdout(), *file, format())
	}
	return command
}

func statusCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "status [SERVER]",
		Short: "Show what running jobs are doing, and who is late",
		Long: "Finds your jobs on this host or, given the host:port of a `goccl serve`, those that met there. It answers\n" +
			"while a job is hung.",
		Example: "  goccl status --watch\n  GOCCL_TOKEN=... goccl status node0:29550 --json",
		Args:    cobra.MaximumNArgs(1),
	}
	watch := command.Flags().Bool("watch", false, "show it again every second, until interrupted")
	format := formatFlags(command, inspect.JSON)
	command.RunE = func(cmd *cobra.Command, args []string) error {
		server, clear := "", ""
		if len(args) > 0 {
			server = completeAddress(strings.TrimSuffix(strings.TrimPrefix(args[0], "goccl://"), "/"))
		}
		if _, err := unix.IoctlGetTermios(1, unix.TCGETS); err == nil && *watch && format() == inspect.Text {
			clear = "\x1b[H\x1b[2J"
		}
		for {
			page := bytes.NewBufferString(clear)
			if err := inspect.Status(cmd.Context(), page, server, format()); err != nil {
				return err
			}
			if _, err := page.WriteTo(cmd.OutOrStdout()); err != nil || !*watch {
				return errors.WithStack(err)
			}
			select {
			case <-cmd.Context().Done():
				return nil
			case <-time.After(time.Second):
			}
		}
	}
	return command
}

func traceCommand() *cobra.Command {
	command := &cobra.Command{
		Use:     "trace DIRECTORY",
		Short:   "Merge and summarise the events that ranks recorded",
		Long:    "Reads what a job wrote with GOCCL_TRACE=DIRECTORY. The file opens in Perfetto.",
		Example: "  GOCCL_TRACE=events torchrun train.py\n  goccl trace events -o trace.json",
		Args:    cobra.ExactArgs(1),
	}
	output := command.Flags().StringP("output", "o", "", "write the merged timeline to this `file`")
	command.RunE = func(cmd *cobra.Command, args []string) error {
		return inspect.Trace(cmd.Context(), cmd.OutOrStdout(), args[0], *output)
	}
	return command
}

func doctorCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, or a whole job",
		Long: "Each problem comes with its remedy, and makes the exit status 1. Started on every host by torchrun, mpirun or\n" +
			"srun, it also compares the ranks' settings and times the links between hosts. Several hosts need GOCCL_TOKEN.",
		Example: "  goccl doctor\n  GOCCL_TOKEN=... srun goccl doctor --at node0:29550",
		Args:    cobra.NoArgs,
	}
	python := command.Flags().String("python", "", "the `interpreter` whose torch to check (default: as for bench)")
	at := command.Flags().String("at", "", "rank 0's `host:port`, where a job's ranks meet (default: NCCL_COMM_ID, or what the launcher says)")
	format := formatFlags(command, inspect.JSON)
	command.RunE = func(cmd *cobra.Command, _ []string) error {
		self, _ := os.Executable()
		return inspect.Doctor(cmd.Context(), cmd.OutOrStdout(), cmp.Or(*python, bench.DefaultPython(filepath.Dir(self))), *at, format())
	}
	return command
}
