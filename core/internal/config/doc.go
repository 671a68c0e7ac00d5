// Package config declares every setting once, and reads the settings from the environment and from NCCL's configuration files.
//
// [Load] returns a [Settings], which is a plain value. The package keeps no state, so each communicator sees the settings as
// they are when it is made. To add a setting, give it a field in config.go and a row in declared.go. Start reading at Load, in
// config.go.
//
//   - sources.go and file.go: where values come from, and the syntax of nccl.conf.
//   - lenient.go: how NCCL reads the values that goccl's own parsers refuse.
//   - notes.go: remarks on what the user set, such as a misspelt name.
//   - The other files parse the values of one topic each.
package config
