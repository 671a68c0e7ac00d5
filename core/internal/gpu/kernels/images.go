package kernels

import (
	"compress/bzip2"
	"crypto/sha256"
	"embed"
	"fmt"
	"io"

	"goccl/core/internal/cuda"
)

//go:embed cubin/*.bz2
var cubins embed.FS

// The code of kernels.cu, peer.cu and onesided.cu.
var (
	Image         = imageOf("kernels", PTX)
	PeerImage     = imageOf("peer", PeerPTX)
	OneSidedImage = imageOf("onesided", OneSidedPTX)
)

// imageOf hashes and decompresses nothing until a GPU asks for its code.
func imageOf(name, ptx string) cuda.Image {
	return cuda.Image{PTX: ptx, Cubin: func(sm int) []byte {
		file, err := cubins.Open(cubinName(name, ptx, sm))
		if err != nil {
			return nil
		}
		defer file.Close()
		cubin, err := io.ReadAll(bzip2.NewReader(file))
		if err != nil {
			return nil
		}
		return cubin
	}}
}

// cubinName is where assemble.py writes the machine code for a GPU. Code for compute capability X.0 runs on every X.Y. The name
// has the PTX's hash, so that code assembled from any other PTX is never found.
func cubinName(name, ptx string, sm int) string {
	digest := sha256.Sum256([]byte(ptx))
	return fmt.Sprintf("cubin/%s.sm_%d0.%x.bz2", name, sm/10, digest[:8])
}
