package call

// Link is what a rank has seen of the way to another, over a network.
type Link struct {
	To            int     `json:"to"`
	Bytes         uint64  `json:"bytes"`
	Saved         uint64  `json:"saved_bytes"`      // by compression
	Speed         float64 `json:"bytes_per_second"` // lately, while it had something to send; 0 if that is not known
	Busy          float64 `json:"busy_seconds"`     // for how long it has had large frames on their way
	RoundTrip     float64 `json:"round_trip_seconds"`
	Reconnections int     `json:"reconnections"`
	Paths         int     `json:"paths"`
	Relayed       bool    `json:"relayed"`
}
