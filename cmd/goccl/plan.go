package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"

	"goccl/cmd/goccl/internal/units"
	"goccl/core"
	"goccl/core/inspect"
	"goccl/core/planner"
)

type planFlags struct {
	planner.Question
	op, typ, bytes, link string
	topo                 string
	routes               *inspect.Routes
	latency              time.Duration
	hosts                int
	json                 bool
}

func planCommand() *cobra.Command {
	var f planFlags
	command := &cobra.Command{
		Use:   "plan",
		Short: "Show the schedules for a collective, and what each would cost",
		Long: "Weighs the schedules for one collective on a cluster that the flags describe, with the cost model that\n" +
			"chooses among them at run time. G and GiB are 2^30 bytes, and GB is 10^9.",
		Example: "  goccl plan --ranks 8 --bytes 14GB --link 450GB/s --algo ring --any-order\n" +
			"  goccl plan --ranks 16384 --ranks-per-host 8 --op all_gather --bytes 1GiB --link 400Gbit/s",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.complete(cmd.Flags().Changed); err != nil {
				return err
			}
			return f.run(cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	flags := command.Flags()
	flags.SortFlags = false
	flags.IntVarP(&f.Ranks, "ranks", "n", 8, "`number` of ranks")
	flags.IntVar(&f.RanksPerHost, "ranks-per-host", 1, "`number` of ranks that share a host and its link")
	flags.IntVar(&f.hosts, "hosts", 0, "`number` of hosts, in place of --ranks-per-host")
	flags.StringVar(&f.topo, "topo", "", "an `XML` topology: each host is like it, with a rank on each GPU. Shows the routes too")
	flags.BoolVar(&f.Interleaved, "interleaved", false, "deal the ranks to the hosts in turn, not in blocks")
	flags.StringVar(&f.op, "op", "all_reduce", "the `collective`")
	flags.StringVar(&f.typ, "type", "float32", "the element `type`")
	flags.StringVar(&f.bytes, "bytes", "32MiB", "`size` of the whole buffer")
	flags.StringVar(&f.link, "link", "100Gbit/s", "`speed` into and out of each host")
	flags.DurationVar(&f.latency, "latency", 15*time.Microsecond, "of a message between hosts")
	flags.BoolVar(&f.TCP, "tcp", false, "count TCP's headers and the ranks' own work too, as the choice at run time does")
	flags.StringVar(&f.Algo, "algo", "", "show only these `algorithms`, written as in NCCL_ALGO")
	flags.BoolVar(&f.AnyOrder, "any-order", false, "plan as with GOCCL_REPRODUCIBLE=0")
	flags.BoolVar(&f.json, "json", false, "print one JSON document in place of a table")
	command.MarkFlagsMutuallyExclusive("hosts", "ranks-per-host")
	command.MarkFlagsMutuallyExclusive("topo", "ranks-per-host")
	command.MarkFlagsMutuallyExclusive("topo", "ranks")
	return command
}

// byName finds one of the values from first to last, however its name is punctuated.
func byName[T interface {
	~uint8
	fmt.Stringer
}](flag, word string, first, last T) (T, error) {
	plain := func(name string) string {
		return strings.NewReplacer("_", "", "-", "", " ", "").Replace(strings.ToLower(name))
	}
	var names []string
	for value := first; value <= last; value++ {
		names = append(names, value.String())
		if plain(value.String()) == plain(word) {
			return value, nil
		}
	}
	return 0, errors.Errorf("%s %q: want one of %s", flag, word, strings.Join(names, ", "))
}

// complete parses the flags that are text into the planner's question.
func (f *planFlags) complete(given func(flag string) bool) (err error) {
	if given("topo") {
		if err := f.route(given); err != nil {
			return err
		}
	} else if given("hosts") {
		if f.hosts < 1 || f.Ranks%f.hosts != 0 {
			return errors.Errorf("--hosts %d: want a divisor of the %d ranks, or use --ranks-per-host", f.hosts, f.Ranks)
		}
		f.RanksPerHost = f.Ranks / f.hosts
	}
	if f.Collective, err = byName("--op", f.op, core.AllReduce, core.Barrier); err != nil {
		return err
	}
	if f.Type, err = byName("--type", f.typ, core.Int8, core.Complex128); err != nil {
		return err
	}
	if f.Bytes, err = units.ParseSize(f.bytes); err != nil {
		return errors.Wrap(err, "--bytes")
	}
	f.Latency = f.latency.Seconds()
	f.Link, err = units.ParseSpeed(f.link)
	return errors.Wrap(err, "--link")
}

// route takes the ranks and the link's speed from the topology file of --topo.
func (f *planFlags) route(given func(flag string) bool) (err error) {
	if !given("hosts") {
		f.hosts = 1
	} else if f.hosts < 1 || f.hosts > planner.MaxRanks {
		return errors.Errorf("--hosts %d: want 1 to %d", f.hosts, planner.MaxRanks)
	}
	if f.routes, err = inspect.Route(f.topo, f.hosts); err != nil {
		return err
	}
	f.Ranks, f.RanksPerHost = f.hosts*f.routes.GPUs, f.routes.GPUs
	if f.routes.Speed > 0 && !given("link") {
		f.link = fmt.Sprintf("%.0fB/s", f.routes.Speed)
	}
	return nil
}

func (f *planFlags) run(out, remarks io.Writer) error {
	all, obeyed, err := planner.Weigh(f.Question)
	if err != nil {
		return err
	}
	if f.Algo != "" {
		all = f.selectNamed(all, obeyed, remarks)
	}
	if f.json {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return errors.WithStack(encoder.Encode(struct {
			Schema     int                 `json:"schema"`
			Candidates []planner.Candidate `json:"candidates"`
			Routes     *inspect.Routes     `json:"routes,omitempty"`
		}{1, all, f.routes}))
	}
	if f.routes != nil {
		fmt.Fprintln(out, f.routes)
	}
	fmt.Fprintf(out, "%v of %s of %v; %d ranks, %d a host; links of %s/s\n\n",
		f.Collective, units.Size(float64(f.Bytes)), f.Type, f.Ranks, min(f.RanksPerHost, f.Ranks), units.Size(f.Link))
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "algorithm\torder\ttime\tsent a rank\ta host's link\trounds\tconnections\t")
	for _, c := range all {
		order := map[bool]string{true: "fixed", false: "other"}[c.FixedOrder]
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%d\t%d\t%s\n", c.Algorithm, order, seconds(c.Seconds),
			units.Size(c.Sent), units.Size(c.Crossing), c.Rounds, c.Connections, remarkOn(c))
	}
	return errors.WithStack(table.Flush())
}

// selectNamed keeps the candidates that --algo asks for. If a job could run none of them, it says why, and adds the one
// that the job would run.
func (f *planFlags) selectNamed(all []planner.Candidate, obeyed bool, remarks io.Writer) []planner.Candidate {
	if obeyed {
		return slices.DeleteFunc(all, func(c planner.Candidate) bool { return !c.Allowed })
	}
	named := slices.DeleteFunc(slices.Clone(all), func(c planner.Candidate) bool { return !c.Named })
	if len(named) == 0 {
		fmt.Fprintf(remarks, "goccl has no such algorithm for %v, and would fall back to its own choice\n", f.Collective)
		return all
	}
	fmt.Fprintf(remarks, "%s changes the order of reduction, so goccl would fall back to its own choice unless GOCCL_REPRODUCIBLE=0\n",
		named[0].Algorithm)
	chosen := slices.IndexFunc(all, func(c planner.Candidate) bool { return c.Chosen })
	return append(named, all[chosen])
}

func remarkOn(c planner.Candidate) string {
	switch {
	case c.Chosen:
		return "chosen"
	case c.NeedsAnyOrder:
		return "needs --any-order"
	case !c.Allowed:
		return "only by name"
	default:
		return ""
	}
}

func seconds(s float64) string {
	switch {
	case s < 1e-3:
		return fmt.Sprintf("%.3g µs", s*1e6)
	case s < 1e-2:
		return fmt.Sprintf("%.3g ms", s*1e3)
	case s < 100:
		return fmt.Sprintf("%.3g s", s)
	default:
		return fmt.Sprintf("%.0f s", s)
	}
}
