// Package linktest is the conformance suite that every kind of link passes.
//
// A link in shared memory calls [Run], in linktest.go. A transport.Network calls [RunNetwork], in network.go, which includes
// Run.
package linktest
