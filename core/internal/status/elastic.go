package status

import "time"

// Elastic is an elastic job, as one of its workers has seen it since that first joined.
type Elastic struct {
	Step    int64    `json:"step"` // how many are committed
	Workers []Worker `json:"workers"`

	Changes     []Change `json:"changes"` // the latest, oldest first
	ChangeCount int      `json:"change_count"`

	Seconds       float64 `json:"seconds"`
	UsefulSeconds float64 `json:"useful_seconds"` // those that went into committed steps
}

// Worker names a worker by its first rank.
type Worker struct {
	Host   string `json:"host"`
	PID    int    `json:"pid"`
	Shards int    `json:"shards"` // in the latest step
}

// Change is a worker's arrival or departure.
type Change struct {
	Time time.Time `json:"time"`
	Step int64     `json:"step"`
	What string    `json:"what"` // "joined", "left" or "lost"
	Host string    `json:"host"`
	PID  int       `json:"pid"`
}

// UsefulShare is from 0 to 1.
func (e *Elastic) UsefulShare() float64 {
	if e.Seconds == 0 {
		return 0
	}
	return e.UsefulSeconds / e.Seconds
}

// longerView returns the one that has seen more. Either may be nil.
func longerView(a, b *Elastic) *Elastic {
	if a == nil || b != nil && b.Seconds > a.Seconds {
		return b
	}
	return a
}
