// Package reducetest helps to test reductions. random.go makes inputs whose sum depends on its order, and mode.go runs code
// under the floating-point modes that an application may leave on its thread.
package reducetest
