// Package fork keeps goccl's descriptors out of forked children. A child that kept one, as a DataLoader worker would,
// holds its parent's sockets open after the parent dies, and so hides that death from the other ranks.
//
// The package owns a bitmap of descriptors, and a pthread_atfork handler that closes them in the child. Start reading at
// [Own]; the rest are conveniences over it.
package fork
