package core

import (
	"encoding/json"

	"goccl/core/internal/fault"
)

// news is a Comm in its role as a control.Handler, which hears from the other ranks. The separate type keeps these
// methods out of the public API.
type news Comm

func (n *news) Failed(_ int, err *fault.Error) {
	if c := (*Comm)(n); c.failure.Set(err) {
		c.spread(false)
	}
}

func (n *news) Gone(rank int, farewell []byte) {
	n.departures.add(departure{rank: rank, farewell: decodeReport(farewell)})
	n.watchdog.kick()
}

func (n *news) Answer(from int, text []byte) []byte {
	var q question
	if from < 0 || from >= n.size || json.Unmarshal(text, &q) != nil {
		return nil
	}
	return (*Comm)(n).report(from, q).encode()
}
