// Package align rounds sizes up to whole units. It has two pure functions.
package align
