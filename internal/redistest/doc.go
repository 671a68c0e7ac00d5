// Package redistest runs a real redis-server for a test.
//
// [Start] is all that most tests need. The server ends with the test.
package redistest
