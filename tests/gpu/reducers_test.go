//go:build gpu

package gpu

import (
	"context"
	"io"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"testing"
	"time"

	"goccl/core"
	"goccl/core/server"
)

// startReducingServer runs one in this rank's process.
func (r *rank) startReducingServer() (port int, stop func()) {
	ctx, stop := context.WithCancel(r.Context())
	listening := make(chan net.Addr)
	go func() {
		r.must(server.Run(ctx, "127.0.0.1:0", func(at net.Addr) { listening <- at }, server.Reduce))
	}()
	return (<-listening).(*net.TCPAddr).Port, stop
}

func onLoopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func (r *rank) hasSummed(port int) bool {
	request, err := http.NewRequestWithContext(r.Context(), http.MethodGet, "http://"+onLoopback(port)+"/metrics", nil)
	r.must(err)
	response, err := http.DefaultClient.Do(request)
	r.must(err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	r.must(err)
	return regexp.MustCompile(`(?m)^goccl_reduced_bytes_total [1-9]`).Match(page)
}

func TestReducingServersSumCUDAMemoryAndMayDie(t *testing.T) {
	t.Setenv("GOCCL_COMPRESSION", "on")
	job{processes: 3, oneQueue: true}.onHosts(t, 1, func(r *rank) {
		port, stop := r.startReducingServer()
		ports := make([]int64, r.size)
		ports[r.rank] = int64(port)
		r.must(r.control.Do(r.Context(), &core.Call{Kind: core.AllReduce, Send: core.Slice(ports), Recv: core.Slice(ports)}))
		t.Setenv("GOCCL_REDUCERS", onLoopback(int(ports[0]))+","+onLoopback(int(ports[1])))
		t.Setenv("NCCL_ALGO", "allreduce:CollNetDirect")
		r.reconnect()

		const bytes = 6 << 20
		w := r.mirrored(plain, 2*bytes+1<<16)
		everyReduction := func() {
			for i, how := range reductions {
				w.collective(core.AllReduce, how, []int{bytes / how.t.Size(), 5, 100_003}[i%3], 0, 0)
			}
		}
		v := r.vector(plain, bytes/4, 1)
		r.do(v.sum())
		v.is(r.size)
		if r.rank < 2 && !r.hasSummed(port) {
			t.Error("a server has summed nothing")
		}
		everyReduction()
		for dying := range 2 {
			if r.rank == dying {
				time.AfterFunc(5*time.Millisecond, stop)
			}
			for range 5 {
				v.fill(1)
				r.do(v.sum())
				v.is(r.size)
			}
			everyReduction()
		}
	})
}
