package plan

import (
	"slices"
	"testing"

	"goccl/core/internal/call"
	"goccl/core/internal/reduce"
)

func observed(hosts []int32, ring ...Measurement) Cluster {
	c := Cluster{Hosts: hosts, Memory: MemorySpeed, Network: TCP(10e9 / 8)}
	c.Observe(hosts, ring)
	return c
}

var near, far = Measurement{118e6, 100e-6}, Measurement{12e6, 40e-3}

func TestSitesAreFoundFromTheRing(t *testing.T) {
	hosts, onlyLong := []int32{0, 1, 2, 3}, Measurement{118e6, 40e-3}
	for name, c := range map[string]struct {
		ring []Measurement
		want []int32
	}{
		"alike":             {[]Measurement{near, near, near, near}, nil},
		"all far":           {[]Measurement{far, far, far, far}, nil},
		"one slow reading":  {[]Measurement{near, far, near, near}, nil},
		"two sites":         {[]Measurement{near, far, near, far}, []int32{0, 0, 1, 1}},
		"by the delay":      {[]Measurement{near, onlyLong, near, onlyLong}, []int32{0, 0, 1, 1}},
		"one host is apart": {[]Measurement{far, far, near, near}, []int32{0, 1, 0, 0}},
	} {
		if got := observed(hosts, c.ring...).Sites; !slices.Equal(got, c.want) {
			t.Errorf("%s: got the sites %v, want %v", name, got, c.want)
		}
	}
}

func TestASumCrossesTheLinkBetweenTwoSitesOnce(t *testing.T) {
	for _, c := range []Cluster{
		observed([]int32{0, 1, 2, 3}, near, far, near, far),
		observed([]int32{0, 0, 1, 1, 2, 2, 3, 3}, near, far, near, far),
		observed([]int32{0, 1, 2, 3, 4, 5, 6, 7}, near, near, near, far, near, near, near, far),
		observed([]int32{0, 1, 2, 3, 4, 5}, near, near, near, far, near, far),
	} {
		p := NewPlanner(c, Rules{})
		shape := p.Choose(&call.Signature{Kind: call.AllReduce, Type: reduce.Float32, Count: 64 << 20})
		var crossing [2]float64
		for rank, site := range c.Sites {
			s := p.Schedule(shape, rank)
			for _, step := range s.Steps {
				for _, to := range step.To {
					if to.Place == Peer && c.Sites[to.Index] != site {
						crossing[site] += 1 / float64(max(s.Pieces, 1))
					}
				}
			}
		}
		if max(crossing[0], crossing[1]) > 1.001 || crossing[0]+crossing[1] < 1.999 {
			t.Errorf("with the sites %v, %s sends %v times the buffer", c.Sites, shape.Algorithm.Name, crossing)
		}
	}
}

func TestOnlyALongLinkGetsManyLanes(t *testing.T) {
	for _, c := range []struct {
		link        Measurement
		least, most int
	}{{near, Lanes, Lanes}, {Measurement{50e6, 0.1}, 5e6 / TileBytes(2), MostLanes}, {Measurement{1e9, 1}, MostLanes, MostLanes}} {
		if got := NewPlanner(observed([]int32{0, 1}, c.link, c.link), Rules{}).Lanes(); got < c.least || got > c.most {
			t.Errorf("%+v has %d lanes", c.link, got)
		}
	}
}
