// Command nvml, installed as goccl-nvml, prints what NVML knows of this machine's GPUs, as JSON. goccl topo runs it.
//
// It is a program of its own because go-nvml leaves its symbols undefined, and whatever links it cannot be loaded under
// LD_BIND_NOW. A job needs only the links of its own GPUs, and gets those from topo.OwnLinks.
package main
