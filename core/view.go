package core

import "goccl/core/internal/call"

// View is host memory whose elements do not lie in one run. A call lists it in Views, and names its Packed memory in a
// buffer. The call copies the elements in when its turn comes, and out before it is complete.
type View = call.View
