package bench

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"strings"

	"github.com/pkg/errors"
)

// greeting opens the protocol, and holds its version.
const greeting = "goccl-bench 3"

// A worker is one rank's process: ../../worker in C, or goccl._bench_worker in Python. It knows nothing of sizes,
// values or statistics. It connects to the abstract Unix socket named by its argument, sends the greeting as a reply,
// and then answers each line with "ok" and the results, or with "error" and a message. Tabs separate the fields, and
// data is in hexadecimal. At the end of its input it leaves its communicators and exits.
//
//	env NAME [VALUE]             sets or removes a variable
//	cuda RANK                    uses CUDA memory; replies with the number of GPUs and the name of its own
//	work                         precedes each call with a small kernel or, on the host, by rewriting the arena
//	load ABI LIBRARY             replies with the library's version
//	token                        replies with a unique id (NCCL's ABI only)
//	join NAME RANK RANKS TOKEN   makes a communicator; replies with the rank, which MPI chooses itself
//	prepare NAME OP TYPE COUNT BLOCK_BYTES IN_PLACE SEND RECV ARENA_BYTES SHARED
//	                             describes the call, with offsets into the arena, and forgets all fills;
//	                             SHARED takes the arena from goccl's shared memory
//	fill OFFSET LENGTH TILE      adds to what is written before each burst
//	run BURSTS CALLS             for each burst: fills, passes a barrier, then times the calls;
//	                             replies with the total in nanoseconds
//	expect OFFSET LENGTH TILE    replies with nothing, or with the position in the region and the contents of the
//	                             first 8-byte word that differs
//	read OFFSET LENGTH           replies with that part of the arena
//	quantize BITS                makes the prepared call send so many bits a value (goccl through torch only)
type worker struct {
	conn    *net.UnixConn
	replies *bufio.Reader
	process *os.Process
}

var errGone = errors.New("its process ended")

// ask sends a command and returns the results.
func (w *worker) ask(command ...any) (string, error) {
	fields := make([]string, len(command))
	for i, field := range command {
		switch field := field.(type) {
		case []byte:
			fields[i] = fmt.Sprintf("%x", field)
		case bool:
			fields[i] = map[bool]string{false: "0", true: "1"}[field]
		default:
			fields[i] = fmt.Sprint(field)
		}
		if strings.ContainsAny(fields[i], "\t\n") {
			return "", errors.Errorf("%q contains a tab or a line break", fields[i])
		}
	}
	if _, err := fmt.Fprintln(w.conn, strings.Join(fields, "\t")); err != nil {
		return "", errGone
	}
	return w.reply()
}

func (w *worker) reply() (string, error) {
	line, err := w.replies.ReadString('\n')
	if err != nil {
		return "", errGone
	}
	status, results, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "\t")
	if status != "ok" {
		return "", errors.New(results)
	}
	return results, nil
}
