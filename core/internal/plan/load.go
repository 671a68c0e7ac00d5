package plan

import "goccl/core/internal/call"

// Load is what one way to run a call asks of the busiest rank, for a runner that has a cost model of its own. All ranks get equal
// figures. Amounts of data are in blocks or pieces, with accumulators counted at their size.
type Load struct {
	Shape
	Network         Link // as this way meets it
	Pieces          int
	Wide            bool // some rank sends accumulators
	Hops, LocalHops int  // on the longest path: between hosts, and inside one
	FarHops         int  // those of the Hops that are between sites

	Steps    float64 // for each tile
	Frames   float64 // for each tile, sent to or received from other hosts
	Touched  float64 // read or written
	Sent     float64 // to any rank
	Copied   float64 // sent to or received from other hosts
	Crossing float64 // into or out of a host
	Leaving  float64 // into or out of a site
}

// Loads describes the candidates for a call. It does not look at the count.
func (p *Planner) Loads(s *call.Signature) (all []Load) {
	for _, c := range p.candidates(s.Kind) {
		shape := c.shapeFor(s)
		wide, e := widening(shape, s), &c.busiest
		all = append(all, Load{
			Shape: shape, Network: p.networkFor(shape.Algorithm), Pieces: c.pieces, Wide: c.wide && !shape.Rounded || shape.Prescaled, Hops: c.hops, LocalHops: c.localHops,
			Steps: e.steps, Frames: e.remote, Touched: e.touched[wide], Sent: c.sent[wide], Copied: e.copied[wide], Crossing: c.crossing[wide],
			Leaving: c.leaving[wide], FarHops: c.farHops,
		})
	}
	return all
}
