package align

type integer interface{ int | uint32 | uint64 }

// Units is how many units it takes to cover n.
func Units[T integer](n, unit T) T { return (n + unit - 1) / unit }

// Up is the least multiple of unit that is at least n.
func Up[T integer](n, unit T) T { return Units(n, unit) * unit }
