package bench

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// progress keeps a status line on a terminal. Anywhere else it writes a line now and then.
type progress struct {
	out         io.Writer
	terminal    bool
	last        time.Time
	done, total int
}

func newProgress(out io.Writer, total int) *progress {
	p := &progress{out: out, last: time.Now(), total: total}
	if file, ok := out.(*os.File); ok {
		_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
		p.terminal = err == nil
	}
	return p
}

func (p *progress) step(what string) {
	p.done++
	p.show(fmt.Sprintf("[%d/%d] %s", p.done, p.total, what))
}

func (p *progress) show(status string) {
	if p.terminal {
		fmt.Fprintf(p.out, "\r\x1b[K%s\r", status)
	} else if time.Since(p.last) > 15*time.Second {
		p.last = time.Now()
		fmt.Fprintln(p.out, status)
	}
}

func (p *progress) clear() {
	if p.terminal {
		fmt.Fprint(p.out, "\r\x1b[K")
	}
}
