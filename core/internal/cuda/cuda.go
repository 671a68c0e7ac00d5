package cuda

// Handles of the driver's objects.
type (
	Stream   uintptr
	Event    uintptr
	Function uintptr
	Module   uintptr
	Graph    uintptr
)

// Same reports whether two handles are sure to name one stream.
func (s Stream) Same(other Stream) bool {
	const perThread = 2 // this handle names another stream on each thread
	return s == other && s != perThread
}

// Ptr is an address on the GPU.
type Ptr uint64

// Handle lets another process map an allocation.
type Handle [64]byte

// Memory is what the driver knows about an address.
type Memory struct {
	Known      bool
	Resident   bool // it lies on one GPU: it is neither managed nor pinned host memory
	Exportable bool // the allocation can have a Handle
	Device     int
	Base       Ptr    // of the allocation
	Size       uint64 // of the allocation
	ID         uint64 // never reused in this process, unlike Base
}

// VirtualExport is one piece of virtual memory that has been exported, so that other processes can map it at addresses of their choice.
type VirtualExport struct {
	Handle Handle
	Base   Ptr // in the exporter's process
	Size   uint64
}

// Granule divides the address and the size of every mapping of virtual memory.
const Granule = 2 << 20

// FlagOp is a stream memory operation. A write stores the low 32 bits of the flag. A wait holds the stream until all
// 64 bits are at least Value, so a CPU that sets a high bit releases every wait for good, whatever is written later.
type FlagOp struct {
	Addr  Ptr
	Value uint32
	Wait  bool
}

// MaxFlagOps is the most operations in one batch.
const MaxFlagOps = 255

// Image is a module's code.
type Image struct {
	PTX string
	// Cubin returns the same code assembled for a compute capability, times ten, or nil if there is none.
	Cubin func(sm int) []byte
}

// Grid is the shape of a launch.
type Grid struct{ X, Y, Threads int }

// Capture describes a stream that is being captured into a graph. The zero value is a stream that is not.
type Capture struct {
	ID    uint64
	Graph Graph
}

// Properties describe a GPU.
type Properties struct {
	UUID            [16]byte
	Multiprocessors int
	Memory          int      // in bytes
	SM              int      // compute capability, times ten
	BusID           [32]byte // text, padded with zeros
}

// Reach is what the driver says of the path from one GPU to another.
type Reach uint8

// The kinds of path.
const (
	NoReach Reach = iota
	Hidden        // this process cannot see the other GPU, but may still be able to import its memory
	ByBus
	ByNVLink // the driver does not name the link, but only NVLink carries atomics between GPUs
)

// Driver is the entry to one process's GPUs.
type Driver interface {
	// Count is the number of GPUs that the process can see.
	Count() int
	// Inspect needs no context.
	Inspect(addr Ptr) (Memory, error)
	// DeviceOf returns the GPU of a stream. A default stream is on the thread's current GPU, or else the first.
	DeviceOf(Stream) (int, error)
	// Open retains a GPU's primary context, the one that the CUDA runtime uses.
	Open(device int) (Context, error)
}

// Context is a GPU's primary context. Every method but Properties, Enter, LaunchAlone and Close must be called between
// Enter and Leave, by one goroutine at a time.
type Context interface {
	Properties() Properties
	// Enter binds the goroutine to its thread and the thread to the context, and exempts it from the limits that
	// graph captures put on driver calls. A background caller is refused once the process has begun to exit.
	Enter(background bool) error
	// Leave puts the thread back as Enter found it.
	Leave()
	Close()

	// Load loads the named kernels at once: a lazy load would wait for the whole GPU. It takes the image's machine code
	// if it can, and otherwise has the driver compile the PTX, which can take seconds.
	Load(image Image, names []string) (Module, []Function, error)
	// Launch runs a kernel that takes one structure, whose bytes are copied before it returns.
	Launch(s Stream, f Function, grid Grid, argument []byte) error
	// LaunchAlone is Launch for a goroutine that has not entered, and may overlap any method but Close.
	LaunchAlone(s Stream, f Function, grid Grid, argument []byte) error
	// Flags enqueues waits and writes, in order.
	Flags(s Stream, ops []FlagOp) error
	// AwaitCount holds a stream until a word in pinned memory is at least count.
	AwaitCount(s Stream, word Ptr, count uint64) error
	// Copy moves bytes between any memory that the GPU can reach.
	Copy(s Stream, to, from Ptr, bytes int) error
	Zero(s Stream, at Ptr, bytes int) error

	// Reach asks about the path from this GPU to another.
	Reach(uuid [16]byte) (Reach, error)
	// EnablePeerAccess lets kernels touch the exportable memory that this process has on another GPU. It is never
	// undone, since the application may count on it too.
	EnablePeerAccess(uuid [16]byte) error

	Alloc(bytes int) (Ptr, error)
	// Export gives the handle with which another process can Import an allocation.
	Export(base Ptr) (Handle, error)
	Import(h *Handle) (Ptr, error)
	// Pin lets the GPU reach host memory that is outside Go's heap.
	Pin(memory []byte) (Ptr, error)

	// AllocVirtual is Alloc, of memory that can be exported too.
	AllocVirtual(bytes int) (Ptr, error)
	// ExportVirtual offers the piece of virtual memory that holds addr, until Unexport.
	ExportVirtual(addr Ptr) (VirtualExport, error)
	Unexport(*VirtualExport)
	// Reserve takes addresses that have no memory behind them.
	Reserve(bytes uint64) (Ptr, error)
	// Map puts an export in reserved addresses. The mapping outlives the export.
	Map(at Ptr, l *VirtualExport) error

	// These may wait for everything that the process has enqueued.
	Unmap(at Ptr, bytes uint64) error
	Unreserve(at Ptr, bytes uint64) error
	Unload(Module) error
	Free(Ptr) error
	Unimport(Ptr) error
	Unpin(memory []byte) error

	// NewStream returns a stream that does not synchronise with the default one.
	NewStream() (Stream, error)
	DestroyStream(Stream) error
	// SynchronizeStream waits for a stream's work.
	SynchronizeStream(Stream) error
	NewEvent() (Event, error)
	DestroyEvent(Event) error
	// Record and Await make an edge inside a capture, unless external is set: then they act at every replay.
	Record(s Stream, e Event, external bool) error
	Await(s Stream, e Event, external bool) error
	// Reached reports, without waiting, whether the work before an event has run.
	Reached(Event) (bool, error)

	Capturing(Stream) (Capture, error)
	// Watch returns a function that reports whether a graph, a copy of it or a replay still exists. That function
	// needs no context, and serves one goroutine at a time.
	Watch(Graph) (alive func() bool, err error)
}
