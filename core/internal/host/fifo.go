package host

// fifo is a queue that stops allocating once it has reached its working size.
type fifo[T any] struct {
	items []*T
	head  int
}

func (q *fifo[T]) all() []*T { return q.items[q.head:] }

func (q *fifo[T]) len() int { return len(q.items) - q.head }

// first returns nil if the queue is empty.
func (q *fifo[T]) first() *T {
	if q.head == len(q.items) {
		return nil
	}
	return q.items[q.head]
}

func (q *fifo[T]) push(item *T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		n := copy(q.items, q.all())
		clear(q.items[n:])
		q.items, q.head = q.items[:n], 0
	}
	q.items = append(q.items, item)
}

func (q *fifo[T]) pop() *T {
	item := q.items[q.head]
	q.items[q.head] = nil
	q.head++
	if q.head == len(q.items) {
		q.items, q.head = q.items[:0], 0
	}
	return item
}

// take removes all()[i].
func (q *fifo[T]) take(i int) *T {
	items := q.all()
	item := items[i]
	copy(items[1:], items[:i])
	items[0] = item
	return q.pop()
}
