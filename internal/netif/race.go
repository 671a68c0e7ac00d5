package netif

import (
	"context"
	"time"

	"github.com/pkg/errors"
)

// attemptDelay is how long a route is tried before the next one starts too. Earlier routes get this lead because a later one
// may go over a slower network.
const attemptDelay = 25 * time.Millisecond

// Race tries routes in order, without waiting long for any. It returns the first result, or nil and why each route
// failed. try must return soon after its context ends; results that come second go to discard.
func Race[Route, Result any](
	ctx context.Context, routes []Route, try func(context.Context, Route) (*Result, error), discard func(*Result),
) (winner *Result, failures []error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	failures = make([]error, len(routes))
	results := make(chan *Result)
	for started, ended := 0, 0; ended < started || winner == nil && started < len(routes); {
		var next <-chan time.Time
		if winner == nil && started < len(routes) {
			go func(i int) {
				var result *Result
				defer func() {
					if value := recover(); value != nil {
						failures[i] = errors.Errorf("internal error, please report it: %v", value)
					}
					results <- result
				}()
				result, failures[i] = try(ctx, routes[i])
			}(started)
			started++
			next = time.After(attemptDelay)
		}
		select {
		case <-next:
		case result := <-results:
			ended++
			if result != nil && winner != nil {
				discard(result)
			} else if result != nil {
				winner = result
				cancel()
			}
		}
	}
	return winner, failures
}
