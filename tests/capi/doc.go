// Package capi has only tests. They build the C libraries with make, and run C programs against them as real processes.
//
// Most cases are scenarios in testdata/*.c, which all compile into one program. testdata/harness.h says how to write
// one. The programs in testdata/standalone are each built alone. The tests own a scratch directory for what they build.
//
// Start at TestScenarios in capi_test.go.
package capi
