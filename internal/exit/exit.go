package exit

import (
	"sync"
	"sync/atomic"
)

var installer atomic.Pointer[func()]

// SetInstaller is called once, by the C library, as the runtime starts.
func SetInstaller(install func()) { installer.Store(new(sync.OnceFunc(install))) }

// NeedHook says that the process now has links to other machines, whose last frames it should see through.
func NeedHook() {
	if install := installer.Load(); install != nil {
		(*install)()
	}
}
