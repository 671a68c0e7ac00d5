package plan

import (
	"testing"

	"goccl/core/internal/call"
)

func TestServersAreChosenWhereTheyWin(t *testing.T) {
	const link = 1e9 / 8
	for name, c := range map[string]struct {
		hosts   []int32
		kind    call.Kind
		servers Reducers
		chosen  bool
	}{
		"eight hosts":           {inBlocks(8, 1), call.AllReduce, Reducers{Count: 8, Speed: link}, true},
		"four hosts of four":    {inBlocks(16, 4), call.AllReduce, Reducers{Count: 4, Speed: link}, true},
		"servers that are slow": {inBlocks(8, 1), call.AllReduce, Reducers{Count: 1, Speed: link / 8}, false},
		"no server":             {inBlocks(8, 1), call.AllReduce, Reducers{}, false},
		"another collective":    {inBlocks(8, 1), call.Reduce, Reducers{Count: 8, Speed: link}, false},
	} {
		shape := planner(c.hosts, Rules{}).WithReducers(c.servers).Choose(floats(c.kind, 32<<20))
		if (shape.Algorithm.Name == CollNet) != c.chosen {
			t.Errorf("%s: the choice is %s", name, shape.Algorithm.Name)
		}
	}
}
