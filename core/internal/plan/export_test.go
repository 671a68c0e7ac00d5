package plan

// Helpers that the tests in package plan_test share with those in this package.
var (
	PlannerOn  = planner
	InBlocks   = inBlocks
	Placements = placements
	Floats     = floats
)
