// Package config declares every setting once, and reads them from the environment and NCCL's configuration files.
package config

import (
	"cmp"
	"fmt"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// Settings holds the value of every setting at one moment.
type Settings struct {
	InitTimeout      time.Duration
	InitTimeoutSet   bool // the user chose it
	HeartbeatTimeout time.Duration
	StallWarning     time.Duration // 0 is never
	Timeout          time.Duration // 0 is no limit
	TimeoutSet       bool          // the user chose Timeout, so even 0 overrides a communicator's own
	HostID           string        // empty unless the user names the host
	Algo             plan.Banned
	Reproducible     bool
	NoSharedMemory   bool
	NoP2P            bool
	RegisterAll      bool
	Peers            Peers
	TopologyFile     string
	TopologyDump     string
	Routing          Routing
	DumpDir          string
	TraceDir         string
	Profiler         string
	Net              Net
	NoRDMA           bool
	Adapters         string // as NCCL_IB_HCA writes them
	Sockets          netif.Choice
	SocketThreads    int // the streams of a TCP link are the product of these two; 0 is not set
	SocketsPerThread int
	TLS              handshake.Encryption
	Server           string // where ranks meet, in place of an id's own process
	Token            Secret
	RestoreFile      string
	RestoreTimeout   time.Duration
	Debug            Verbosity
	Subsystems       Subsystems
	DebugFile        string // with its % escapes

	// Texts holds the value in force of every setting but the token: as it was given, as NCCL would read it, or its default.
	Texts map[string]string

	// Notes are remarks on what was read. Load cannot log them, as the logger depends on its result.
	Notes []Note
}

// Note is a remark on the user's settings.
type Note struct {
	Warning bool // probably a mistake
	Text    string
}

type setting struct {
	name     string
	fallback string // parsed like a user's value; empty leaves the zero value
	help     string
	parse    func(s *Settings, text string) error // nil when a file cannot hold it, and it is not read here
}

const confFile, token, initTimeout = "NCCL_CONF_FILE", "GOCCL_TOKEN", "GOCCL_INIT_TIMEOUT"

var declared = []setting{
	{initTimeout, "300", "Seconds to wait for all ranks to join a communicator. If set, it overrides the process group's timeout.",
		func(s *Settings, text string) error { return parsePositiveSeconds(&s.InitTimeout, text) }},
	{"GOCCL_HEARTBEAT_TIMEOUT", "60", "Seconds of silence after which a rank is reported as unresponsive. Calls that wait for each other in a cycle fail after ten times as long.",
		func(s *Settings, text string) error { return parsePositiveSeconds(&s.HeartbeatTimeout, text) }},
	{"GOCCL_STALL_WARNING", "30", "Seconds that a call waits before a warning names the late rank. 0 is never.",
		func(s *Settings, text string) error { return parseSeconds(&s.StallWarning, text) }},
	{"GOCCL_TIMEOUT", "", "Seconds that a call may wait. It overrides the timeout that a process group was made with. 0 is no limit.",
		func(s *Settings, text string) error { s.TimeoutSet = true; return parseSeconds(&s.Timeout, text) }},
	{"GOCCL_DUMP_DIR", "", "A directory in which each rank of a failed communicator writes its last calls.",
		func(s *Settings, text string) error { s.DumpDir = text; return nil }},
	{"GOCCL_TRACE", "", "A directory in which ranks record events for `goccl trace`.",
		func(s *Settings, text string) error { s.TraceDir = text; return nil }},
	{"NCCL_PROFILER_PLUGIN", "", "A profiler plugin: a library, `NAME` for `libnccl-profiler-NAME.so`, or `none`.",
		func(s *Settings, text string) error { s.Profiler = text; return nil }},
	{"GOCCL_NCCL_VERSION", "23203", "What `ncclGetVersion` reports, as `22809` or `2.28.9`.", nil},
	{"GOCCL_CACHE_DIR", "", "Where the Python package keeps what it compiles.", nil},
	{"GOCCL_PYTHON", "", "The Python that `goccl bench` runs. The installed `goccl` command sets it to its own.", nil},
	{"GOCCL_SHARE_GPU", "", "The GPUs that `goccl run --share-gpu` deals out to workers. It sets this itself.", nil},
	{"GOCCL_LOCAL_RANK", "", "A worker's `LOCAL_RANK` before `--share-gpu` made that 0. It is set for the worker to read.", nil},
	{"NCCL_HOSTID", "", "This host's identity. Ranks with different values count as being on different hosts.",
		(*Settings).parseHostID},
	{"NCCL_ALGO", "", "The algorithms that collectives may use. It never changes a result unless `GOCCL_REPRODUCIBLE=0`.",
		(*Settings).parseAlgo},
	{"GOCCL_REPRODUCIBLE", "1", "0 allows schedules that reduce in another order, where they are faster.",
		func(s *Settings, text string) error { return parseSwitch(&s.Reproducible, text) }},
	{"NCCL_SHM_DISABLE", "0", "1 makes ranks on one host use the network.",
		func(s *Settings, text string) error { return parseSwitch(&s.NoSharedMemory, text) }},
	{"NCCL_P2P_DISABLE", "0", "1 moves CUDA memory through the host, even between ranks that share a GPU.",
		func(s *Settings, text string) error { return parseSwitch(&s.NoP2P, text) }},
	{"NCCL_P2P_LEVEL", "PXB", "The farthest GPUs that may reach each other's memory.",
		func(s *Settings, text string) error { return s.Routing.PeerLevel.parse(text) }},
	{"GOCCL_PEER_KERNELS", "0", "1 has each rank run its own kernel even on a shared GPU, to test that path.",
		func(s *Settings, text string) error { return parseSwitch(&s.Peers.Forced, text) }},
	{"NCCL_PROTO", "", "The protocols that may be used between GPUs: `Simple`, `LL`, `LL128`.",
		func(s *Settings, text string) error { return s.Peers.Proto.parse(text) }},
	{"NCCL_MIN_NCHANNELS", "", "The fewest thread blocks over which a call between GPUs is spread.",
		func(s *Settings, text string) error { return parseChannels(&s.Peers.MinChannels, text) }},
	{"NCCL_MAX_NCHANNELS", "", "The most thread blocks that a call between GPUs uses.",
		func(s *Settings, text string) error { return parseChannels(&s.Peers.MaxChannels, text) }},
	{"NCCL_LOCAL_REGISTER", "1", "0 keeps collectives between GPUs off other ranks' own buffers, even registered ones.",
		func(s *Settings, text string) error { return parseSwitch(&s.Peers.InPlace, text) }},
	{"GOCCL_REGISTER_ALL", "0", "1 treats all CUDA memory as registered. Large calls are faster, but freed memory comes back late.",
		func(s *Settings, text string) error { return parseSwitch(&s.RegisterAll, text) }},
	{"NCCL_TOPO_FILE", "", "A topology in NCCL's XML, laid over what is found.",
		func(s *Settings, text string) error { s.TopologyFile = text; return nil }},
	{"NCCL_TOPO_DUMP_FILE", "", "Where rank 0 writes its host's topology.",
		func(s *Settings, text string) error { s.TopologyDump = text; return nil }},
	{"NCCL_NET_GDR_LEVEL", "PXB", "In `goccl plan --topo`, the farthest adapter that may reach a GPU's memory.",
		func(s *Settings, text string) error { return s.Routing.DirectLevel.parse(text) }},
	{"NCCL_PXN_DISABLE", "0", "1 keeps an all-to-all between hosts from relaying over NVLink to reach an adapter.",
		func(s *Settings, text string) error { return parseSwitch(&s.Routing.NoPXN, text) }},
	{"NCCL_NET", "", "The link between hosts: `Socket` for TCP; `IB` or `Libfabric` for libfabric with any provider. A provider that runs over TCP also needs `GOCCL_TLS=0`.",
		func(s *Settings, text string) error { s.parseNet(text); return nil }},
	{"NCCL_IB_DISABLE", "0", "1 keeps goccl off RDMA adapters.",
		func(s *Settings, text string) error { return parseSwitch(&s.NoRDMA, text) }},
	{"NCCL_IB_HCA", "", "The RDMA adapters to use, such as `mlx5_0,mlx5_1` or `^mlx5_2`.",
		(*Settings).parseAdapters},
	{"NCCL_SOCKET_IFNAME", "", "The interfaces to use, such as `eth`, `=eth0` or `^docker`.",
		(*Settings).parseInterfaces},
	{"NCCL_SOCKET_FAMILY", "", "`AF_INET` for IPv4 alone, or `AF_INET6` for IPv6.",
		func(s *Settings, text string) error { return s.Sockets.Family.Parse(text) }},
	{"GOCCL_PORT_RANGE", "", "The TCP ports to listen on, such as `50000-50999`.",
		func(s *Settings, text string) error { return s.Sockets.Ports.Parse(text) }},
	{"NCCL_SOCKET_NTHREADS", "", "Times `NCCL_NSOCKS_PERTHREAD`, the TCP streams to a rank, up to 16. It starts no thread.",
		func(s *Settings, text string) error { return parseCount(&s.SocketThreads, text) }},
	{"NCCL_NSOCKS_PERTHREAD", "", "See `NCCL_SOCKET_NTHREADS`.",
		func(s *Settings, text string) error { return parseCount(&s.SocketsPerThread, text) }},
	{"GOCCL_TLS", "", "TCP that leaves the machine is encrypted unless this is 0, and has checksums either way. 1 also encrypts loopback, and rules out RDMA.",
		func(s *Settings, text string) error { return s.parseTLS(text) }},
	{"NCCL_COMM_ID", "", "The `host:port` at which ranks meet, so that each can make the unique id itself.",
		(*Settings).parseServer},
	{token, "", "A secret that every rank of a job must have in order to join. A `goccl serve` beyond loopback needs it too.",
		func(s *Settings, text string) error { s.Token = Secret(text); return nil }},
	{RestoreFile, "", "A file with the address of the Redis at which ranks meet after a checkpoint.",
		func(s *Settings, text string) error { s.RestoreFile = text; return nil }},
	{RestoreTimeout, "300", "Seconds that a restore waits for that Redis, and for the other ranks.",
		func(s *Settings, text string) error { return parsePositiveSeconds(&s.RestoreTimeout, text) }},
	{"NCCL_COMM_BLOCKING", "", "0 or 1 overrides `blocking` in every `ncclConfig_t`.",
		func(_ *Settings, text string) error { return parseSwitch(new(bool), text) }},
	{"NCCL_DEBUG", "WARN", "How much to log: `WARN`, `INFO` or `TRACE`.",
		func(s *Settings, text string) error { return s.Debug.parse(text) }},
	{"NCCL_DEBUG_SUBSYS", "^COLL", "The subsystems that log below `WARN`: a list, `ALL`, or `^` and those to leave out.",
		func(s *Settings, text string) error { return s.Subsystems.parse(text) }},
	{"NCCL_DEBUG_FILE", "", "A file for the log. `%h` is the host name and `%p` the process id.",
		func(s *Settings, text string) error { s.DebugFile = text; return nil }},
	{confFile, "", "A file of settings, read in place of `~/.nccl.conf`.", nil},
}

// Load reads the settings afresh. The environment comes first, then the user's file, then the system's.
func Load() (Settings, error) { return load("/etc/nccl.conf") }

func load(systemFile string) (Settings, error) {
	given, notes, err := gather(systemFile)
	if err != nil {
		return Settings{}, err
	}
	s := Settings{Notes: append(notes, remarks(given)...), Texts: map[string]string{}}
	_, s.InitTimeoutSet = given[initTimeout]
	for _, d := range declared {
		v, ok := given[d.name]
		if !ok {
			v = value{text: d.fallback}
		}
		text, err := s.apply(d, v)
		if err != nil {
			return Settings{}, err
		}
		if d.name != token {
			s.Texts[d.name] = text
		}
	}
	return s, nil
}

// apply gives a setting its value, and returns the text that is in force. A value that the setting's parser refuses is an
// error only if NCCL would not start with it either.
func (s *Settings) apply(d setting, v value) (string, error) {
	problem := s.tryParse(d, v.text)
	if problem == nil {
		return v.text, nil
	}
	complaint := fmt.Sprintf("%s=%q%s: %v", d.name, v.text, v.where(), problem)
	reading, starts := ncclReading(d.name, v.text)
	inForce := cmp.Or(reading, d.fallback)
	if !starts || s.tryParse(d, inForce) != nil {
		return "", fault.New(fault.InvalidArgument, "%s", complaint)
	}
	outcome := "it is ignored"
	if reading != "" {
		outcome = fmt.Sprintf("it counts as %q, as in NCCL", reading)
	}
	s.Notes = append(s.Notes, Note{true, complaint + "; " + outcome})
	return inForce, nil
}

// tryParse changes nothing if it fails, though a parser may have stored part of the value by then.
func (s *Settings) tryParse(d setting, text string) error {
	if d.parse == nil || text == "" {
		return nil
	}
	trial := *s
	if err := d.parse(&trial, text); err != nil {
		return err
	}
	*s = trial
	return nil
}
