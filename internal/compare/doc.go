// Package compare has the comparison for sorting that the standard package cmp lacks. It keeps no state.
package compare
