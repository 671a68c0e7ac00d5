package reduce

import "unsafe"

// Kernels runs jobs with one instruction set.
type Kernels struct {
	Name string
	Run  func(*Job)
	Copy func(to, from unsafe.Pointer, n int, destination uint8)
}

// EachKernels lists the instruction sets of this CPU.
func EachKernels() (all []Kernels) {
	for set := range widest + 1 {
		all = append(all, Kernels{set.String(), func(j *Job) { j.run(set) }, set.copy})
	}
	return all
}

var Convert = convert
