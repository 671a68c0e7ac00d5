package core

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"goccl/core/internal/fault"
	"goccl/internal/memfile"
)

var dumping sync.Mutex

// leaveEvidence saves the last calls and the unfinished events of this actor's communicators. When very many are failing, only the
// first few save the others'.
func (c *Comm) leaveEvidence() {
	dumping.Lock()
	defer dumping.Unlock()
	var others []*Comm
	if familyDumps.take() {
		others = slices.DeleteFunc(c.family(), func(other *Comm) bool { return other == c })
	}
	for _, sibling := range append(others, c) {
		sibling.tracer.SaveUnfinished()
		if sibling.dumpDir != "" {
			sibling.dump()
		}
	}
}

// dump writes the rank's last calls to GOCCL_DUMP_DIR. docs/reference/formats.md describes the format.
func (c *Comm) dump() {
	type calls struct {
		Calls  uint64   `json:"calls"`
		Recent []string `json:"recent"`
	}
	var paths [2]calls
	for i, h := range c.histories() {
		paths[i] = calls{h.Calls, []string{}}
		for _, record := range h.Recent {
			paths[i].Recent = append(paths[i].Recent, record.String())
		}
	}
	seat, failure := c.seatOf(c.rank, ""), ""
	if err := c.failure.Err(); err != nil {
		failure = fault.From(err).Message
	}
	text, _ := json.MarshalIndent(map[string]any{
		"version": 1, "time": time.Now(), "job": c.job, "id": c.id, "name": c.name, "rank": c.rank, "size": c.size,
		"host": seat.Host, "pid": seat.PID, "failure": failure, "host_memory": paths[0], "cuda_memory": paths[1],
	}, "", "  ")
	text = append(text, '\n')
	err := memfile.Fits(int64(len(text))) // a longer write would raise SIGXFSZ, which kills a C program
	if err == nil {
		err = os.MkdirAll(c.dumpDir, 0o750)
	}
	if err == nil {
		err = os.WriteFile(filepath.Join(c.dumpDir, fmt.Sprintf("goccl-%s-rank%d.json", c.id, c.rank)), text, 0o600)
	}
	if err != nil {
		c.log.Sugar().Warnf("GOCCL_DUMP_DIR: %v", err)
	}
}
