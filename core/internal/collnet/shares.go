package collnet

import "slices"

// shares is a cycle of servers, in which each comes as often as its speed warrants, and as evenly as can be.
type shares []int

// sharesOf gives no share to a server whose speed is zero, which not all may be. All members get the same result, since it fuses no
// operations.
func sharesOf(speeds []float64) (cycle shares) {
	const fastestTurns, alike = 32, 1.4 // A smaller difference from the median may be the error of the measurement.
	working := slices.DeleteFunc(slices.Sorted(slices.Values(speeds)), func(speed float64) bool { return speed == 0 })
	median, speeds := working[len(working)/2], slices.Clone(speeds)
	for server, speed := range speeds {
		if speed < alike*median && median < alike*speed {
			speeds[server] = median
		}
	}
	turns, total, fastest := make([]int, len(speeds)), 0, slices.Max(speeds)
	for server, speed := range speeds {
		turns[server] = int(speed / fastest * fastestTurns)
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
