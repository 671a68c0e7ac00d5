package inspect

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"goccl/core"
	"goccl/core/internal/config"
	"goccl/internal/netif"
)

// job is this process's place among those that a launcher started.
type job struct {
	rank, size int
	world      *core.Comm
}

// rankReport is what each rank tells the others.
type rankReport struct {
	Host, Name string
	Settings   map[string]string
	Found      findings
}

const networkRemedy = "Open the ports between those hosts (GOCCL_PORT_RANGE keeps goccl to a few), or choose a network that " +
	"they share with NCCL_SOCKET_IFNAME."

// examine checks the job. Rank 0 returns the findings of all ranks, and the others return only the number of problems. A rank
// that cannot reach the rest returns its own findings.
func (j *job) examine(ctx context.Context, own findings, settings map[string]string) (findings, int) {
	// Ranks that differ in NCCL_ALGO or GOCCL_REPRODUCIBLE could not even form a communicator, so all get the same values. The
	// short heartbeat makes a dead link show soon.
	for name, value := range map[string]string{"NCCL_ALGO": "^nvls", "GOCCL_REPRODUCIBLE": "1", "GOCCL_STALL_WARNING": "0", "GOCCL_TIMEOUT": "0",
		"GOCCL_HEARTBEAT_TIMEOUT": "15"} {
		_ = os.Setenv(name, value)
	}
	var err error
	j.world, err = core.InitFromEnv(ctx, core.Config{Name: "doctor"})
	if err != nil {
		own.problem("job", "Start it on every host, with the same GOCCL_TOKEN and GOCCL_TLS. "+networkRemedy, "%s", reason(err))
		return own, 0
	}
	defer j.world.Destroy() //nolint:errcheck // a failure has been reported
	name, _ := os.Hostname()
	mine := rankReport{Host: fmt.Sprint(netif.LocalNetwork(), settings["NCCL_HOSTID"]), Name: name, Settings: settings, Found: own}
	all, err := j.allGatherReports(ctx, &mine)
	if err == nil {
		mine.Found = j.probeLinks(ctx, all)
		var links []rankReport
		links, err = j.allGatherReports(ctx, &rankReport{Found: mine.Found})
		if err == nil {
			return j.mergeReports(all, links)
		}
		own = append(own, mine.Found...)
	}
	own.problem("job", networkRemedy, "%s", reason(err))
	return own, 0
}

func (j *job) allGatherReports(ctx context.Context, own *rankReport) ([]rankReport, error) {
	text, _ := json.Marshal(own)
	lengths := make([]int64, j.size)
	if err := j.world.Do(ctx, &core.Call{Kind: core.AllGather, Send: core.Slice([]int64{int64(len(text))}), Recv: core.Slice(lengths)}); err != nil {
		return nil, err
	}
	room := int(slices.Max(lengths))
	texts, all := make([]uint8, room*j.size), make([]rankReport, j.size)
	copy(texts[j.rank*room:], text)
	err := j.world.Do(ctx, &core.Call{Kind: core.AllGather, Send: core.Slice(texts[j.rank*room:][:room]), Recv: core.Slice(texts)})
	for rank := 0; err == nil && rank < j.size; rank++ {
		err = json.Unmarshal(texts[rank*room:][:lengths[rank]], &all[rank])
	}
	return all, err
}

// probeLinks times the link between each two hosts, using the first rank of each. In a round, every host has at most one
// partner.
func (j *job) probeLinks(ctx context.Context, all []rankReport) (f findings) {
	var leaders []int
	seen := map[string]bool{}
	for rank, d := range all {
		if !seen[d.Host] {
			seen[d.Host] = true
			leaders = append(leaders, rank)
		}
	}
	own := slices.Index(leaders, j.rank)
	for round := 0; own >= 0 && round < len(leaders); round++ {
		partner := leaders[(round-own+len(leaders))%len(leaders)]
		if partner == j.rank {
			continue
		}
		pair := []int{min(j.rank, partner), max(j.rank, partner)}
		names := fmt.Sprintf("%s (rank %d) and %s (rank %d)", all[pair[0]].Name, pair[0], all[pair[1]].Name, pair[1])
		trip, speed, err := j.timeLink(ctx, pair)
		if j.rank != pair[0] { // the lower rank reports for both
			continue
		}
		if err != nil {
			f.problem("links", networkRemedy, "%s: %s", names, reason(err))
		} else {
			f = append(f, finding{Check: "links", Text: fmt.Sprintf("%s: a round trip of %s%s each way", names, brief(trip), atSpeed(speed)), Speed: speed})
		}
	}
	return f
}

// timeLink measures the round trip and the speed between two ranks, both of which call it.
func (j *job) timeLink(ctx context.Context, pair []int) (trip time.Duration, speed float64, err error) {
	c, err := j.world.Subgroup(ctx, pair, core.Config{})
	if err != nil {
		return 0, 0, err
	}
	defer c.Destroy() //nolint:errcheck // its calls have returned theirs
	// Both ranks get the slower one's time, so they stop together.
	timed := func(data []uint8) time.Duration {
		start := time.Now()
		err = cmp.Or(err, c.Do(ctx, &core.Call{Kind: core.AllGather, Send: core.Slice(data[c.Rank()*len(data)/2:][:len(data)/2]), Recv: core.Slice(data)}))
		took := []int64{int64(time.Since(start))}
		err = cmp.Or(err, c.Do(ctx, &core.Call{Kind: core.AllReduce, Op: core.Max, Send: core.Slice(took), Recv: core.Slice(took)}))
		return time.Duration(took[0])
	}
	trip = time.Hour
	for range 20 {
		start := time.Now()
		err = cmp.Or(err, c.Do(ctx, &core.Call{Kind: core.Barrier}), c.Do(ctx, &core.Call{Kind: core.Barrier}))
		trip = min(trip, time.Since(start))
	}
	enough := max(100*time.Millisecond, 12*trip) // A shorter transfer would mostly show the delay, and TCP's slow start.
	for bytes, took := 1<<18, time.Duration(0); err == nil && bytes <= 64<<20 && took < enough; bytes *= 4 {
		data := make([]uint8, 2*bytes)
		_, _ = rand.Read(data) // A slow link would compress anything else, and seem fast. It is documented never to fail.
		took = timed(data)
		speed = float64(bytes) / max(took-trip/2, took/2).Seconds()
	}
	return trip, speed, err
}

// mergeReports joins equal findings of different ranks, compares the ranks' settings, and adds the timed links.
func (j *job) mergeReports(all, links []rankReport) (f findings, problems int) {
	places := map[[3]string]int{}
	for rank, d := range all {
		for _, one := range d.Found {
			key := [3]string{one.Check, one.Text, one.Remedy}
			if _, seen := places[key]; !seen {
				places[key] = len(f)
				f = append(f, one)
			}
			f[places[key]].Ranks = append(f[places[key]].Ranks, rank)
		}
	}
	order := func(one finding) int {
		return slices.IndexFunc(all[0].Found, func(first finding) bool { return first.Check == one.Check })
	}
	slices.SortStableFunc(f, func(a, b finding) int { return order(a) - order(b) })
	f.compareSettings(all)
	var timed findings
	for _, d := range links {
		timed = append(timed, d.Found...)
	}
	f = append(f, timed.withSlowOnesMarked()...)
	if j.rank == 0 {
		return f, 0
	}
	return nil, f.problems()
}

// mayDiffer names the settings that describe a host or a process.
var mayDiffer = strings.Fields(`NCCL_HOSTID NCCL_SOCKET_IFNAME NCCL_IB_HCA GOCCL_PORT_RANGE GOCCL_ADVERTISE NCCL_COMM_ID NCCL_CONF_FILE NCCL_DEBUG
	NCCL_DEBUG_SUBSYS NCCL_DEBUG_FILE NCCL_TOPO_FILE NCCL_TOPO_DUMP_FILE GOCCL_CACHE_DIR GOCCL_PYTHON GOCCL_SHARE_GPU GOCCL_LOCAL_RANK
	GOCCL_TRACE GOCCL_DUMP_DIR GOCCL_COMPRESSION NCCL_COMM_BLOCKING`)

func (f *findings) compareSettings(all []rankReport) {
	before := len(*f)
	for _, name := range slices.Sorted(maps.Keys(all[0].Settings)) {
		if slices.Contains(mayDiffer, name) {
			continue
		}
		holders := holdersOfValues(all, name)
		if len(holders) == 1 {
			continue
		}
		var values []string
		for _, ranks := range holders {
			values = append(values, fmt.Sprintf("%q on %s", all[ranks[0]].Settings[name], listRanks(ranks)))
		}
		f.problem("settings", "Give it one value on every host; look in nccl.conf too.", "%s is %s", name, strings.Join(values, "; "))
	}
	if len(*f) == before {
		f.note("settings", "all %d ranks agree", len(all))
	}
}

// holdersOfValues groups the ranks by the value that they give a setting, however they spell it.
func holdersOfValues(all []rankReport, name string) (holders [][]int) {
	for rank, report := range all {
		i := slices.IndexFunc(holders, func(ranks []int) bool {
			return config.Equivalent(name, all[ranks[0]].Settings[name], report.Settings[name])
		})
		if i < 0 {
			i, holders = len(holders), append(holders, nil)
		}
		holders[i] = append(holders[i], rank)
	}
	return holders
}

// withSlowOnesMarked makes a problem of a link with under a quarter of the fastest's speed.
func (f findings) withSlowOnesMarked() findings {
	var fastest float64
	for _, link := range f {
		fastest = max(fastest, link.Speed)
	}
	for i, link := range f {
		if link.Speed > 0 && link.Speed < fastest/4 {
			f[i].Remedy = "That is far below the fastest link. Check those hosts' cables and interface speeds, and that NCCL_SOCKET_IFNAME allows the fast network."
		}
	}
	return f
}
