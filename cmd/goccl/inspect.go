package main

import (
	"github.com/spf13/cobra"

	"goccl/core/inspect"
)

// formatFlags adds a flag for each format, and returns what reads the choice.
func formatFlags(command *cobra.Command, formats ...inspect.Format) func() inspect.Format {
	var names []string
	chosen := map[inspect.Format]*bool{}
	for _, format := range formats {
		flag := map[inspect.Format][2]string{
			inspect.JSON: {"json", "print one JSON document"}, inspect.DOT: {"dot", "print a graph for Graphviz"},
			inspect.XML: {"xml", "print a file for NCCL_TOPO_FILE"},
		}[format]
		names, chosen[format] = append(names, flag[0]), command.Flags().Bool(flag[0], false, flag[1])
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
