package main

import (
	"os"
	"path/filepath"
	"time"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"

	"goccl/cmd/goccl/internal/bench"
	"goccl/internal/netns"
)

func benchCommand() *cobra.Command {
	var o bench.Options
	command := &cobra.Command{
		Use:   "bench",
		Short: "Time goccl beside MPI, Gloo and NCCL on this host",
		Long: "Starts ranks of goccl and of its peers, has them take turns at the same calls, checks the results,\n" +
			"and prints time, algorithm bandwidth and bus bandwidth as nccl-tests defines them.",
		Example: "  goccl bench\n" +
			"  goccl bench -n 2,8 --op all_gather,reduce_scatter --size 4K..64M\n" +
			"  goccl bench -n 4 --hosts 2 --link 1Gbit/s --size 32M --also NCCL_ALGO=halving\n" +
			"  goccl bench --hosts 2 --link 400Mbit/s --delay 100ms --loss 0.1% --size 32M\n" +
			"  goccl bench --api torch --device cuda --work --type float32,bfloat16 --size 4K,1M,32M",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.SimulatesNetwork() {
				if status, ran := netns.Rerun(cmd.Context()); ran {
					os.Exit(status)
				}
			}
			executable, err := os.Executable()
			if err != nil {
				return errors.Wrap(err, "find goccl's files")
			}
			o.Directory = filepath.Dir(executable)
			return bench.Run(cmd.Context(), o, cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	flags := command.Flags()
	flags.SortFlags = false
	flags.IntSliceVarP(&o.Ranks, "ranks", "n", []int{2}, "`numbers` of ranks")
	flags.StringSliceVar(&o.Ops, "op", []string{"all_reduce"}, "`operations`: all_reduce, broadcast, reduce,\n"+
		"all_gather, reduce_scatter, all_to_all, gather, scatter, send_recv, or all")
	flags.StringSliceVar(&o.Types, "type", []string{"float32"}, "element `types`, such as bfloat16 or int64, or all")
	flags.StringSliceVar(&o.Sizes, "size", []string{"8..128Mx8"}, "`sizes` such as 4K, and ranges: 4K..1M doubles,\n"+
		"4K..1Mx4 quadruples. G and GiB are 2^30 bytes, and GB is 10^9")
	flags.StringVar(&o.Data, "data", "whole", "the `values`: whole, gradients, random, or a directory of .f32 files")
	flags.IntVar(&o.Bits, "bits", 0, "have goccl send each value of a sum in this `number` of bits: 8 or 4")
	flags.BoolVar(&o.OutOfPlace, "out-of-place", false, "use separate input and output buffers")
	flags.BoolVar(&o.SharedMemory, "shared-memory", false, "put goccl's buffers in its shared memory, and time ordinary memory beside it")
	flags.StringVar(&o.API, "api", "c", "call goccl through this `interface`: c or torch")
	flags.StringVar(&o.Device, "device", "cpu", "`kind` of memory: cpu or cuda")
	flags.BoolVar(&o.Work, "work", false, "have each rank rewrite its buffers, or run a small kernel, before each call, as training does")
	flags.IntVar(&o.Hosts, "hosts", 1, "divide the ranks among this `number` of hosts, which talk over TCP on loopback")
	flags.StringVar(&o.Link, "link", "", "make the hosts network namespaces, with links of this `speed`, such as 1Gbit/s")
	flags.StringSliceVar(&o.Cables, "cables", nil, "in place of --link, join the hosts by a separate network of each of these `speeds`")
	flags.IntVar(&o.Sites, "sites", 0, "divide the hosts among this `number` of sites; --delay and --loss are then between sites")
	flags.StringVar(&o.SiteLink, "site-link", "", "`speed` of the link that all traffic into and out of a site shares")
	flags.DurationVar(&o.Delay, "delay", 0, "add this `time`, such as 40ms, to the round trip between hosts")
	flags.StringVar(&o.Loss, "loss", "", "lose this `share` of the packets between hosts, such as 0.1%")
	flags.IntVar(&o.Reducers, "reducers", 0, "add this `number` of hosts with such links, and run a reducing server on each")
	flags.StringSliceVar(&o.Peers, "peers", nil, "`names` among mpich, openmpi, gloo and nccl, or none\n"+
		"(default: the installed MPIs for c; gloo, and nccl on cuda, for torch)")
	flags.StringArrayVar(&o.MPIs, "mpi", nil, "time the MPI with this prefix or mpirun `path`; may be repeated")
	flags.StringArrayVar(&o.Libraries, "lib", nil, "time the library with NCCL's ABI at this `path`; may be repeated")
	flags.StringArrayVar(&o.Variants, "also", nil, "time goccl again with these `settings`, such as NCCL_ALGO=halving;\n"+
		"may be repeated")
	flags.StringVar(&o.Python, "python", "", "`path` of the interpreter that has torch (default: goccl's own)")
	flags.IntVar(&o.Rounds, "rounds", 5, "`number` of turns that each library takes at each size")
	flags.DurationVar(&o.Turn, "time", 100*time.Millisecond, "length of a turn")
	flags.BoolVar(&o.JSON, "json", false, "print one JSON document in place of tables")
	flags.StringVar(&o.Plot, "plot", "", "also draw latency and bandwidth in this .svg, .png or .pdf `file`")
	return command
}
