// Package inspect looks at machines and jobs from outside. It is what `goccl topo`, `status`, `trace` and `doctor` run.
package inspect
