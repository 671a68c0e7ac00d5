package collnet

import "slices"

// shares is a cycle of servers, in which each comes as often as its speed warrants, and as evenly as can be.
type shares []int

// sharesOf gives no share to a server whose speed is zero. All members get the same result, since it only compares whole numbers.
func sharesOf(speeds []float64) (cycle shares) {
	const fastestTurns, asFast = 32, 0.8 // A smaller difference may be the error of the measurement.
	turns, total, fastest := make([]int, len(speeds)), 0, slices.Max(speeds)
	for server, speed := range speeds {
		if speed >= asFast*fastest {
			speed = fastest
		}
		if speed > 0 {
			turns[server] = int(speed / fastest * fastestTurns)
		}
		total += turns[server]
	}
	for credit := make([]int, len(speeds)); len(cycle) < total; {
		for server := range credit {
			credit[server] += turns[server]
		}
		next := slices.Index(credit, slices.Max(credit))
		cycle, credit[next] = append(cycle, next), credit[next]-total
	}
	return cycle
}

// turnOf numbers the tiles so that those which are under way together have different turns.
func turnOf(at position, depth int) uint64 { return at.Index + uint64(at.Lane)*uint64(depth) }

func (s shares) serverOf(at position, depth int) int { return s[turnOf(at, depth)%uint64(len(s))] }
