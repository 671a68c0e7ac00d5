// Package backoff paces a poll outside the data path: its pauses double, from 50 µs to 100 ms. It owns nothing but that pause.
package backoff
