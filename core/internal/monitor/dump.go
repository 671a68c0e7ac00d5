package monitor

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"goccl/core/internal/fault"
	"goccl/internal/memfile"
)

// dumping keeps two goroutines from writing one file.
var dumping sync.Mutex

// Dump saves the last calls and the unfinished trace events of this participant's communicators. When very many are failing, only the
// first few save those of the others.
func (m *Monitor) Dump() {
	dumping.Lock()
	defer dumping.Unlock()
	var others []*Monitor
	if dumpLimit.Allow() {
		others = filter(m.siblings(), func(other *Monitor) bool { return other != m })
	}
	for _, each := range append(others, m) {
		each.tracer.SaveUnfinished()
		if each.DumpDir == "" {
			continue
		}
		if err := each.writeDump(); err != nil {
			each.View.Log.Sugar().Warnf("GOCCL_DUMP_DIR: %v", err)
		}
	}
}

// writeDump writes the rank's last calls. docs/reference/formats.md describes the file.
func (m *Monitor) writeDump() error {
	type calls struct {
		Calls  uint64   `json:"calls"`
		Recent []string `json:"recent"`
	}
	var byMemory [2]calls
	for i, h := range m.Calls.Histories() {
		byMemory[i] = calls{h.Calls, []string{}}
		for _, record := range h.Recent {
			byMemory[i].Recent = append(byMemory[i].Recent, record.String())
		}
	}
	v := m.View
	own, failure := v.Member(v.Rank), ""
	if err := v.Failure(); err != nil {
		failure = fault.From(err).Message
	}
	text, _ := json.MarshalIndent(map[string]any{ // it has no value that could be refused
		"version": 1, "time": time.Now(), "job": v.Job, "id": v.ID, "name": v.Name, "rank": v.Rank, "size": v.Size,
		"host": own.Host, "pid": own.PID, "failure": failure, "host_memory": byMemory[0], "cuda_memory": byMemory[1],
	}, "", "  ")
	text = append(text, '\n')
	if err := memfile.Fits(int64(len(text))); err != nil { // a longer write would raise SIGXFSZ, which kills a C program
		return err
	}
	if err := os.MkdirAll(m.DumpDir, 0o750); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(m.DumpDir, fmt.Sprintf("goccl-%s-rank%d.json", v.ID, v.Rank)), text, 0o600)
}
