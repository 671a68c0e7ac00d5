package reduce

// Kernels runs jobs with one instruction set.
type Kernels struct {
	Name string
	Run  func(*Job)
}

// EachKernels lists the instruction sets of this CPU.
func EachKernels() (all []Kernels) {
	for set := range widest + 1 {
		all = append(all, Kernels{set.String(), func(j *Job) { j.run(set) }})
	}
	return all
}

var Convert = convert
