// Package tests holds the checks that span the tree: its layers, its style, and what its documents name. Each directory below it is a
// suite that runs goccl as a user would, in real processes. CONTRIBUTING.md says which suite covers which part.
package tests
