package network_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"

	"goccl/internal/netns"
)

var root, _ = filepath.Abs("../..")

func command(t testing.TB) string {
	if output, err := exec.Command("make", "-C", root, "-f", "mk/native.mk", "build/bin/goccl").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return filepath.Join(root, "build/bin/goccl")
}

func serve(t testing.TB, host *netns.Host, listen string, env ...string) (server *process, address string) {
	server = launch(t, host, env, command(t), "serve", "--listen", listen)
	return server, server.expect(t, "listening on")
}

func awaitMetrics(t testing.TB, address string, lines ...string) {
	t.Helper()
	var page []byte
	for deadline := time.Now().Add(hangTimeout); len(lines) > 0; time.Sleep(5 * time.Millisecond) {
		response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get("http://" + address + "/metrics")
		must(t, err)
		page, _ = io.ReadAll(response.Body)
		must(t, response.Body.Close())
		if strings.Contains(string(page), lines[0]+"\n") {
			lines = lines[1:]
		} else if time.Now().After(deadline) {
			t.Fatalf("no %q in:\n%s", lines[0], page)
		}
	}
}

func metricsOn(t testing.TB, host *netns.Host, address string) string {
	t.Helper()
	dial := func(_ context.Context, network, address string) (conn net.Conn, err error) {
		err = host.Do(func() (err error) {
			conn, err = net.Dial(network, address)
			return err
		})
		return conn, err
	}
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}).Get("http://" + address + "/metrics")
	must(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	must(t, err)
	return string(page)
}

func TestAServerServesManyJobsAndTheyOutliveIt(t *testing.T) {
	server, address := serve(t, nil, "0")
	if !strings.HasPrefix(address, "127.0.0.1:") {
		t.Fatalf("it listens on %s", address)
	}
	named := func(name string, size int) job {
		return job{script: script{Size: size, Elements: 1000, Rounds: 2, Server: address, Job: name}}
	}
	first, second := named("a job/with \"text\"", 2), named("another", 3)
	running := []ranks{first.begin(t), second.begin(t)}
	for _, p := range append(running[0].all, running[1].all...) {
		p.expect(t, "ready")
	}
	for range 2 { // successive jobs reuse the address
		job{script: script{Size: 3, Elements: 10, Rounds: 1}, env: []string{"NCCL_COMM_ID=" + address}}.run(t)
	}
	awaitMetrics(t, address, `goccl_jobs_total{outcome="formed"} 4`, "goccl_waiting_jobs 0")

	must(t, server.Process.Signal(syscall.SIGTERM))
	must(t, server.Wait())
	first.verify(t, running[0].proceed())
	second.verify(t, running[1].proceed())
}

func TestAnAbandonedJobIsForgotten(t *testing.T) {
	_, address := serve(t, nil, ":0")
	j := job{script: script{Size: 2, Elements: 10, Rounds: 1, Server: address, Job: "x"}}
	incomplete := job{script: j.script, adjust: func(s *script, _ *[]string) { s.Size = 5 }}.begin(t)
	awaitMetrics(t, address, "goccl_waiting_ranks 2", "goccl_waiting_jobs 1")
	must(t, incomplete.all[0].Process.Kill())
	wantParts(t, incomplete.all[1].expect(t, "error"), "rank 0", "exited")
	awaitMetrics(t, address, "goccl_waiting_jobs 0", `goccl_jobs_total{outcome="failed"} 1`)
	j.run(t)
}

func TestHealthAndReflection(t *testing.T) {
	_, address := serve(t, nil, "localhost:0")
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(t.Context(), hangTimeout)
	defer cancel()
	health, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	must(t, err)
	stream, err := grpc_reflection_v1.NewServerReflectionClient(conn).ServerReflectionInfo(ctx)
	must(t, err)
	must(t, stream.Send(&grpc_reflection_v1.ServerReflectionRequest{
		MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{},
	}))
	services, err := stream.Recv()
	must(t, err)
	wantParts(t, fmt.Sprint(health, services), "SERVING", "grpc.health.v1.Health")
}

func TestBeyondLoopbackATokenIsDemanded(t *testing.T) {
	h := simulate(t, netns.Config{Hosts: 3})
	refused := launch(t, h[2], nil, command(t), "serve", "--listen", "0.0.0.0:7000")
	if err := refused.Wait(); err == nil {
		t.Error("it ran without a token")
	}
	wantParts(t, refused.log.String(), "GOCCL_TOKEN")

	serve(t, h[2], "0.0.0.0:7000", "GOCCL_TOKEN=open sesame")
	j := job{script: script{Elements: 1000, Rounds: 1, Server: h[2].IPv4.String() + ":7000", Job: "x"}, hosts: h[:2]}
	for _, j.env = range [][]string{nil, {"GOCCL_TOKEN=open barley"}} {
		wantParts(t, j.begin(t).all[1].expect(t, "error"), "GOCCL_TOKEN")
	}
	j.env = []string{"GOCCL_TOKEN=open sesame", "GOCCL_TLS=1"}
	j.run(t)
}

func TestWithNoServerRankZeroServes(t *testing.T) {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, free.Close())
	for range 2 {
		job{script: script{Size: 3, Elements: 10, Rounds: 1}, env: []string{"NCCL_COMM_ID=" + free.Addr().String()}}.run(t)
	}
	h := simulate(t, netns.Config{Hosts: 2})
	job{script: short, hosts: h, env: []string{fmt.Sprintf("NCCL_COMM_ID=[%v]:7000", h[0].IPv6), "GOCCL_TOKEN=x"}}.run(t)
}

func TestWithNoTokenOnlyTheSameUserIsAdmitted(t *testing.T) {
	const nobody = 65534
	asNobody(t) // skips the test if there can be no other user
	_, served := serve(t, nil, "0")
	free, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, free.Close())
	// Where no server runs, rank 0 serves, as it does for from_env. So the other user is first a rank, and then the server.
	for _, c := range []struct {
		address   string
		otherUser int
	}{{served, 1}, {free.Addr().String(), 1}, {free.Addr().String(), 0}} {
		j := job{script: script{Size: 2}, env: []string{"NCCL_COMM_ID=" + c.address}}
		j.adjust = func(s *script, _ *[]string) {
			if s.Rank == c.otherUser {
				s.User = nobody
			}
		}
		r := j.begin(t)
		wantParts(t, r.all[1].expect(t, "error"), "another user", "GOCCL_TOKEN")
		must(t, r.all[0].Process.Kill())
		_ = r.all[0].Wait()
	}

	_, shared := serve(t, nil, "0", "GOCCL_TOKEN=x")
	j := job{script: script{Size: 2, Elements: 10, Rounds: 1, Server: shared}, env: []string{"GOCCL_TOKEN=x"}}
	j.adjust = func(s *script, _ *[]string) { s.User = s.Rank * nobody }
	j.run(t)
}

func TestRanksOfTwoJobsAtOneAddressAreRefused(t *testing.T) {
	_, address := serve(t, nil, "0")
	start := func(slurm func(rank int) string) ranks {
		j := job{script: script{Size: 2, Elements: 10, Rounds: 1}, env: []string{"NCCL_COMM_ID=" + address, "WORLD_SIZE=2"}}
		j.adjust = func(s *script, env *[]string) {
			*env = append(*env, strings.Fields(fmt.Sprint("RANK=", s.Rank, " ", slurm(s.Rank)))...)
		}
		return j.begin(t)
	}
	for _, p := range start(func(rank int) string { return fmt.Sprint("SLURM_JOB_ID=", 70+rank) }).all {
		wantParts(t, p.expect(t, "error"), "two jobs", "SLURM_JOB_ID=70", "SLURM_JOB_ID=71")
	}
	start(func(int) string { return "SLURM_JOB_ID=70" }).proceed().result(t)
	// Neither Slurm job has enough tasks for the communicator, so they are meant to meet.
	start(func(rank int) string { return fmt.Sprint("SLURM_NTASKS=1 SLURM_JOB_ID=", 70+rank) }).proceed().result(t)
}
