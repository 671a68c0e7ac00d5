// Package planner shows what goccl's cost model makes of a collective, on a cluster that need not exist. It is what goccl plan
// runs.
//
// Describe a call and a cluster in a [Question], and pass that to [Weigh]. The package does no I/O and keeps no state.
package planner
