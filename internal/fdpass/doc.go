// Package fdpass passes open files to the same user's other processes on this host.
//
// The owner calls [Export], and sends the [Handle] to its peers by any means. Each of them calls [Import]. The package owns
// one abstract Unix socket, on which the process listens only while it has a file exported.
package fdpass
