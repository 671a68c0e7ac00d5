package host

import "maps"

// scanLimit is how many items a matchQueue compares one by one, which up to there is faster than a map.
const scanLimit = 8

// keyed is a pointer to an item of a matchQueue.
type keyed[T any] interface {
	*T
	Key() uint32

	// Next is the item's pointer to the next one with the same key. Only its queue uses that.
	Next() **T
}

// matchQueue gives out the earliest of its items with a given key, in constant time on average, whatever order the keys are
// asked for in. Items start in a plain queue. A search that has to pass over many moves them to a map, so that no later search
// looks at them again. Messages that are received in the order they were sent never touch the map.
type matchQueue[T any, P keyed[T]] struct {
	recent  fifo[T]
	older   map[uint32]chain[T] // all of these came before all in recent
	indexed int32               // the items in older
	peak    int32               // the most items that older has held
}

// chain is a linked list of the items with one key, earliest first.
type chain[T any] struct{ first, last *T }

func (q *matchQueue[T, P]) len() int { return q.recent.len() + int(q.indexed) }

func (q *matchQueue[T, P]) push(item *T) { q.recent.push(item) }

// find returns the earliest item with the key, or nil.
func (q *matchQueue[T, P]) find(key uint32) *T {
	item, _ := q.locate(key)
	return item
}

// take is find, and removes the item.
func (q *matchQueue[T, P]) take(key uint32) *T {
	if q.indexed == 0 { // the usual cases, which small calls must not pay much for
		first := q.recent.first()
		if first == nil {
			return nil
		}
		if P(first).Key() == key {
			return q.recent.pop()
		}
	}
	item, place := q.locate(key)
	switch {
	case item == nil:
	case place >= 0:
		q.recent.take(place)
	default:
		q.unindex(key)
	}
	return item
}

// locate also returns the item's place in q.recent, which is negative if it is not there.
func (q *matchQueue[T, P]) locate(key uint32) (item *T, place int) {
	if q.indexed > 0 {
		if same, ok := q.older[key]; ok {
			return same.first, -1
		}
	}
	for q.recent.len() > scanLimit && P(q.recent.first()).Key() != key {
		q.index(q.recent.pop())
	}
	for place, item := range q.recent.all() {
		if P(item).Key() == key {
			return item, place
		}
	}
	return nil, -1
}

func (q *matchQueue[T, P]) index(item *T) {
	if q.older == nil {
		q.older = map[uint32]chain[T]{}
	}
	key := P(item).Key()
	same := q.older[key]
	if same.first == nil {
		same.first = item
	} else {
		*P(same.last).Next() = item
	}
	same.last = item
	q.older[key] = same
	q.indexed++
	q.peak = max(q.peak, q.indexed)
}

// unindex removes the earliest item with the key from the map.
func (q *matchQueue[T, P]) unindex(key uint32) {
	same := q.older[key]
	link := P(same.first).Next()
	same.first, *link = *link, nil
	if same.first == nil {
		delete(q.older, key)
	} else {
		q.older[key] = same
	}
	q.indexed--
	if q.indexed == 0 && q.peak > maxSpare { // a map never shrinks
		q.older, q.peak = nil, 0
	}
}

// all yields every item. Those with the same key come in order.
func (q *matchQueue[T, P]) all(yield func(*T) bool) {
	for _, same := range q.older {
		for item := same.first; item != nil; item = *P(item).Next() {
			if !yield(item) {
				return
			}
		}
	}
	for _, item := range q.recent.all() {
		if !yield(item) {
			return
		}
	}
}

// drain removes each item, and then passes it to f.
func (q *matchQueue[T, P]) drain(f func(*T)) {
	older := q.older
	q.older, q.indexed, q.peak = nil, 0, 0
	for _, same := range older {
		for item := same.first; item != nil; {
			link := P(item).Next()
			next := *link
			*link = nil
			f(item)
			item = next
		}
	}
	for q.recent.len() > 0 {
		f(q.recent.pop())
	}
}

// signalCounts counts signals by tag. It keeps one tag out of the map, since most programs use no more.
type signalCounts struct {
	tag    int32
	count  int64
	others map[int32]int64
}

func (t *signalCounts) empty() bool { return t.count == 0 && len(t.others) == 0 }

func (t *signalCounts) add(tag int32) {
	switch {
	case t.empty() || t.count > 0 && t.tag == tag:
		t.tag = tag
		t.count++
	case t.others == nil:
		t.others = map[int32]int64{tag: 1}
	default:
		t.others[tag]++
	}
}

// take removes as many of the wanted signals as there are, and returns their number.
func (t *signalCounts) take(tag int32, wanted int64) (taken int64) {
	if t.count > 0 && t.tag == tag {
		taken = min(t.count, wanted)
		t.count -= taken
		return taken
	}
	count := t.others[tag]
	if count > wanted {
		t.others[tag] = count - wanted
		return wanted
	}
	delete(t.others, tag)
	return count
}

func (t *signalCounts) clone() signalCounts {
	return signalCounts{t.tag, t.count, maps.Clone(t.others)}
}
