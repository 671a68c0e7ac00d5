// Package launcher reads what torchrun, mpirun and Slurm tell the processes that they start. It keeps no state.
//
// [Find], in launcher.go, returns a process's rank, the size of its job, and where the ranks can meet. [Identity], in
// identity.go, returns the variables that tell one job from another.
package launcher
