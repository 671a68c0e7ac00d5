// Package topo describes a machine's GPUs and network adapters and the links between them, and plans routes over those. It
// returns plain values, and keeps no state but NVML's answers to [OwnLinks].
//
// A [Machine] is a PCIe tree for each CPU, with NVLinks between GPUs. Start reading at machine.go, and then at [Discover],
// which probes this machine and lays the user's file over it.
//
//   - probe.go: reading sysfs.
//   - nvlinks.go and libnvml.go: asking NVML, from inside a job, for one GPU's links.
//   - parse.go and write.go: NCCL's topology XML, and Graphviz.
//   - gpus.go, rings.go and routes.go: the rings and chains that a job's GPUs use.
package topo
