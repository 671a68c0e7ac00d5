package config

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"time"

	"goccl/core/internal/fault"
	"goccl/core/internal/plan"
	"goccl/internal/codec"
	"goccl/internal/handshake"
	"goccl/internal/netif"
)

// Settings holds the value of every setting at one moment.
type Settings struct {
	InitTimeout      time.Duration
	InitTimeoutSet   bool // the user chose InitTimeout
	HeartbeatTimeout time.Duration
	HeartbeatSet     bool          // the user chose HeartbeatTimeout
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
	Compression      codec.Mode
	Reducers         []string // as host:port, sorted
	Server           string   // where ranks meet, in place of an id's own process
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

// ValueError is Load's error for a setting whose value is refused. It wraps a fault.Error that has the message.
type ValueError struct {
	Name  string // of the setting
	cause error
}

func (e *ValueError) Error() string { return e.cause.Error() }

func (e *ValueError) Unwrap() error { return e.cause }

// Load reads the settings afresh. The environment comes first, then the user's file, then the system's.
func Load() (Settings, error) { return load("/etc/nccl.conf") }

func load(systemFile string) (Settings, error) {
	given, notes, err := readSources(systemFile)
	if err != nil {
		return Settings{}, err
	}
	s := Settings{Notes: append(notes, describeGiven(given)...), Texts: map[string]string{}}
	_, s.InitTimeoutSet = given[initTimeout]
	_, s.HeartbeatSet = given[heartbeatTimeout]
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
	message := fmt.Sprintf("%s=%q%s: %v", d.name, v.text, v.where(), problem)
	reading, starts := ncclReading(d.name, v.text)
	inForce := cmp.Or(reading, d.fallback)
	if !starts || s.tryParse(d, inForce) != nil {
		return "", &ValueError{Name: d.name, cause: fault.New(fault.InvalidArgument, "%s", message)}
	}
	outcome := "it is ignored"
	if reading != "" {
		outcome = fmt.Sprintf("it counts as %q, as in NCCL", reading)
	}
	s.Notes = append(s.Notes, Note{true, message + "; " + outcome})
	return inForce, nil
}

// tryParse parses text into s. A parser may store part of a value before it fails, so it works on a copy, and s is unchanged
// after an error.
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

// Equivalent reports whether two texts give a setting the same value, as "on" and "1" do.
func Equivalent(name, a, b string) bool {
	i := slices.IndexFunc(declared, func(d setting) bool { return d.name == name })
	if i < 0 || declared[i].parse == nil || a == b {
		return a == b
	}
	var first, second Settings
	return first.tryParse(declared[i], a) == nil && second.tryParse(declared[i], b) == nil && reflect.DeepEqual(first, second)
}
