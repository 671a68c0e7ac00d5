package trace

/*
#cgo CFLAGS: -Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "foreign.h"
*/
import "C"

import (
	"cmp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/pkg/errors"
	"go.uber.org/zap"

	"goccl/core/internal/call"
)

// plugin is one communicator's context in a profiler plugin.
type plugin struct {
	library *C.Plugin
	context C.uintptr_t
	name    *C.char
	isV4    bool // version 4, which knows no API events
}

type loadResult struct {
	library *C.Plugin
	err     error
}

var (
	pluginsMu sync.Mutex // guards plugins, and serialises their init and finalize, which some plugins need
	plugins   = map[string]loadResult{}
	pluginLog atomic.Pointer[zap.Logger]
)

// load finds a plugin as NCCL does. If no name is given, it is no error to find none.
func load(name string) (*C.Plugin, error) {
	runtime.LockOSThread() // dlerror's text is the thread's
	defer runtime.UnlockOSThread()
	paths := []string{"libnccl-profiler.so"}
	if name != "" {
		paths = []string{name, "libnccl-profiler-" + name + ".so"}
	}
	var problems []string
	for _, path := range paths {
		var why *C.char
		text := C.CString(path)
		defer C.free(unsafe.Pointer(text))
		if library := C.gocclLoadPlugin(text, &why); library != nil || name == "" {
			return library, nil
		}
		problems = append(problems, C.GoString(why))
	}
	return nil, errors.Errorf("cannot use %q: %s", name, strings.Join(problems, "; "))
}

func openPlugin(name string, comm *Communicator, log *zap.Logger) (*plugin, error) {
	if strings.EqualFold(name, "none") {
		return nil, nil
	}
	pluginsMu.Lock()
	defer pluginsMu.Unlock()
	l, tried := plugins[name]
	if !tried {
		l.library, l.err = load(name)
		plugins[name] = l
		if l.err != nil {
			return nil, l.err
		}
	}
	if l.library == nil {
		return nil, nil
	}
	pluginLog.Store(log.Named("PROFILE"))
	var context C.uintptr_t
	id, _ := strconv.ParseUint(comm.ID, 16, 64)
	text := C.CString(comm.Name)
	if result := C.gocclInitPlugin(l.library, &context, C.uint64_t(id), text, C.int(comm.Hosts), C.int(comm.Size), C.int(comm.Rank)); result != 0 {
		C.free(unsafe.Pointer(text))
		return nil, errors.Errorf("the plugin's init gave error %d, so this communicator goes without it", int(result))
	}
	return &plugin{l.library, context, text, C.gocclPluginVersion(l.library) == 4}, nil
}

//export gocclPluginSaid
func gocclPluginSaid(level C.int, text *C.char) {
	const warn = 2
	if level == warn {
		pluginLog.Load().Warn(C.GoString(text))
	} else {
		pluginLog.Load().Info(C.GoString(text))
	}
}

func (p *plugin) close() {
	if p != nil {
		pluginsMu.Lock()
		defer pluginsMu.Unlock()
		C.gocclFinalizePlugin(p.library, p.context)
		C.free(unsafe.Pointer(p.name))
	}
}

// names holds the C strings that plugins have been given. Plugins keep those pointers, so they are never freed.
var names sync.Map

func internName(name string) C.uintptr_t {
	text, ok := names.Load(name)
	if !ok {
		text, _ = names.LoadOrStore(name, C.uintptr_t(uintptr(unsafe.Pointer(C.CString(name)))))
	}
	return text.(C.uintptr_t)
}

var spellings = strings.NewReplacer("AllToAll", "AlltoAll", "_", "")

// A plugin that asks for an event gets its ancestors too.
const (
	underProxyOp = C.eventProxyStep | C.eventNetPlugin
	underRun     = C.eventProxyOp | C.eventKernelCh | underProxyOp
	underGroup   = C.eventColl | C.eventP2p | underRun
)

// pluginChannels is the most channels that a plugin is told of. NVIDIA's example plugin has room for no more, and does not
// check.
const pluginChannels = 32

// start tells the plugin that a span has begun, if its mask asks for that event or one below it.
func (p *plugin) start(s *Span, seq uint64) {
	if p == nil || s.Kind == Channel && s.Index >= pluginChannels {
		return
	}
	mask, d := C.gocclPluginMask(p.library), C.Description{rank: C.int(s.recorder.Rank), index: C.int(s.Index), parts: C.int(s.count)}
	start := func(event, descendants C.int, parent uintptr) uintptr {
		if mask&(event|descendants) == 0 || p.isV4 && event >= C.eventGroupApi || parent == 0 && s.Kind != Group {
			return 0
		}
		d._type, d.parent = event, C.uintptr_t(parent)
		return uintptr(C.gocclStartEvent(p.library, p.context, d))
	}
	api, run := C.int(C.eventCollApi), C.int(C.eventColl)
	if c := s.call; c != nil {
		describeCall(&d, c)
		if call.PointToPoint(c.Kind) {
			api, run = C.eventP2pApi, C.eventP2p
		}
	}
	switch s.Kind {
	case Group:
		s.handle = start(C.eventGroupApi, C.eventGroup|C.eventCollApi|C.eventP2pApi|C.eventKernelLaunch|underGroup, 0)
		s.groupHandle = start(C.eventGroup, underGroup, 0)
	case Call:
		s.handle = start(api, run|underRun, s.parent.handle)
	case Run:
		group := s.parent.parent.groupHandle
		d.seq, d.algorithm, d.group = C.uint64_t(seq), internName(strings.ToUpper(s.Algorithm)), C.uintptr_t(group)
		d.protocol, d.parts = internName(strings.ToUpper(s.Protocol)), min(d.parts, pluginChannels)
		parent := s.parent.handle
		if p.isV4 {
			parent = group
		}
		s.handle = start(run, underRun, parent)
	case Channel:
		d.time = C.uint64_t(s.Start)
		s.handle = start(C.eventKernelCh, 0, s.parent.handle)
	case Network:
		d.channel, d.count = C.int(s.parent.Index), C.uint64_t(s.Bytes)
		if s.Sends {
			d.sends = 1
		}
		s.handle = start(C.eventProxyOp, underProxyOp, s.parent.parent.handle)
		p.state(s, C.stateInProgress, 0)
	case Step:
		s.handle = start(C.eventProxyStep, C.eventNetPlugin, s.parent.handle)
		wait := C.int(C.stateRecvWait)
		if s.Sends {
			wait = C.stateSendWait
		}
		p.state(s, wait, int64(s.Bytes))
	}
}

func describeCall(d *C.Description, c *call.Call) {
	datatype := spellings.Replace(c.Type.String())
	d.operation, d.datatype = internName(spellings.Replace(c.Kind.String())), internName("nccl"+strings.ToUpper(datatype[:1])+datatype[1:])
	d.send, d.recv = C.uintptr_t(uintptr(c.In.First.Addr)), C.uintptr_t(uintptr(c.Out.First.Addr))
	d.count, d.root, d.stream = C.uint64_t(cmp.Or(max(c.Count, 0), int64(c.In.Longest()))), C.int(c.Root), C.uintptr_t(c.Stream)
}

func (p *plugin) state(s *Span, state C.int, argument int64) {
	if s.handle != 0 {
		C.gocclEventState(p.library, C.uintptr_t(s.handle), state, C.uint64_t(argument))
	}
}

func (p *plugin) stop(s *Span) {
	if p == nil {
		return
	}
	if s.Kind == Channel {
		p.state(s, C.stateKernelChStop, s.Event.End)
	}
	for _, handle := range []uintptr{s.groupHandle, s.handle} {
		if handle != 0 {
			C.gocclStopEvent(p.library, C.uintptr_t(handle))
		}
	}
}
