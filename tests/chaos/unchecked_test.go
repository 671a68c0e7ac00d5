package chaos_test

// In these scenarios a rank makes its calls and reads their results, but never looks at an error. It must either see
// right values or be stopped by a fault of its CUDA context.

import (
	"encoding/json"
	"os"
	"time"

	"goccl/core"
)

// uncheckedHoldTimeout takes the place of the heartbeat timeout, which most scenarios leave long.
const uncheckedHoldTimeout = 200 * time.Millisecond

func (p *rankRunner) runUnchecked(id core.UniqueID) (err error) {
	defer func() {
		if problem := recover(); problem != nil { // Its stream's methods panic when the driver fails.
			if !p.stream.Faulted() {
				panic(problem)
			}
			p.Faulted = true
		}
		err = json.NewEncoder(os.Stdout).Encode(p.outcome)
	}()
	if err := p.work(id); err != nil { // It could not make a group, and so has nothing to call.
		p.Error = err.Error()
		return nil
	}
	p.enter(len(p.steps) + 2)
	if p.rank == p.victim {
		<-p.fired
	}
	for _, c := range p.comms {
		if c != nil {
			_ = c.Destroy()
		}
	}
	return nil
}

func (p *rankRunner) startUnchecked(g *core.Group, async bool) {
	if !async {
		_ = g.Do(p.ctx)
		return
	}
	work, _ := g.Start()
	if work != nil {
		_ = work.Join(p.stream.Handle())
	}
}
