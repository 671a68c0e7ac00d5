package capi_test

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// exports returns a library's sorted symbols, and checks that it needs only the C library.
func exports(t *testing.T, name string) (names []string) {
	t.Helper()
	must(t, buildAll())
	file, err := elf.Open(filepath.Join(libraries, name))
	must(t, err)
	defer file.Close()
	if soname, _ := file.DynString(elf.DT_SONAME); !slices.Equal(soname, []string{name}) {
		t.Errorf("the SONAME of %s is %v", name, soname)
	}
	needed, _ := file.ImportedLibraries()
	for _, library := range needed {
		if !regexp.MustCompile(`^(libc\.|libdl\.|libpthread\.|ld-)`).MatchString(library) {
			t.Errorf("%s needs %s", name, library)
		}
	}
	symbols, err := file.DynamicSymbols()
	must(t, err)
	for _, symbol := range symbols {
		if symbol.Section == elf.SHN_UNDEF || elf.ST_BIND(symbol.Info) == elf.STB_LOCAL {
			continue
		}
		if weak := elf.ST_BIND(symbol.Info) == elf.STB_WEAK; weak != strings.HasPrefix(symbol.Name, "nccl") && !isCheckpoint(symbol.Name) {
			t.Errorf("%s: weak is %v", symbol.Name, weak)
		}
		names = append(names, symbol.Name)
	}
	slices.Sort(names)
	return names
}

func isCheckpoint(name string) bool { return strings.HasPrefix(name, "ncclCheckpoint") }

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

func wantSame(t *testing.T, got, want []string) {
	t.Helper()
	for _, name := range slices.Concat(got, want) {
		if slices.Contains(got, name) != slices.Contains(want, name) {
			t.Errorf("%s: exported is %v", name, slices.Contains(got, name))
		}
	}
}

func withProfilingAliases(names []string) (all []string) {
	for _, name := range names {
		all = append(all, name, "p"+name)
	}
	return all
}

func TestLibgocclExportsItsHeader(t *testing.T) {
	var declared []string
	function := regexp.MustCompile(`(?m)^\w.* (goccl\w+)\(`)
	for _, match := range function.FindAllStringSubmatch(read(t, include+"/goccl.h"), -1) {
		declared = append(declared, match[1])
	}
	wantSame(t, exports(t, "libgoccl.so.0"), declared)
}

func TestLibncclExportsEveryNameAndItsProfilingAlias(t *testing.T) {
	got := slices.DeleteFunc(exports(t, "libnccl.so.2"), isCheckpoint)
	plain := slices.DeleteFunc(slices.Clone(got), func(name string) bool { return !strings.HasPrefix(name, "nccl") })
	wantSame(t, got, withProfilingAliases(plain))

	list, err := os.ReadFile(root + "/../shared/nccl-symbols.txt")
	if err != nil {
		t.Skip("no list of NCCL's symbols")
	}
	wantSame(t, plain, strings.Fields(string(list)))
}

func TestHeadersCompileAsCAndCPlusPlus(t *testing.T) {
	for _, language := range [][]string{{"cc", "-xc", "-std=c99"}, {"c++", "-xc++", "-std=c++11"}} {
		must(t, build(append(language, "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-pedantic",
			"-include", include+"/goccl.h", "-include", include+"/nccl.h", "-include", include+"/goccl_device.h", os.DevNull)...))
	}
}

func TestOurHeaderAgreesWithNVIDIAs(t *testing.T) {
	headers := os.Getenv("GOCCL_TEST_NCCL_HEADERS")
	if headers == "" {
		t.Skip("GOCCL_TEST_NCCL_HEADERS names no directory with NVIDIA's nccl.h; `make test` sets it")
	}
	// Theirs includes CUDA's headers, for two types.
	dir := t.TempDir()
	cuda := "#include <stddef.h>\ntypedef struct CUstream_st* cudaStream_t;\ntypedef struct CUevent_st* cudaEvent_t;\n"
	must(t, os.WriteFile(dir+"/cuda_runtime.h", []byte(cuda), 0o600))
	must(t, os.WriteFile(dir+"/cuda_fp16.h", nil, 0o600))
	theirs := []string{"-I", headers, "-I", dir}

	must(t, compile(dir+"/ours", "testdata/standalone/facts.c", "-I", include))
	must(t, compile(dir+"/theirs", append(theirs, "testdata/standalone/facts.c")...))
	if got, want := run(t, nil, dir+"/ours"), run(t, nil, dir+"/theirs"); got != want {
		t.Errorf("ours:\n%s\nNVIDIA's:\n%s", got, want)
	}

	// C refuses a second declaration of a function that differs from the first.
	ours := read(t, include+"/nccl.h")
	prototypes := ours[strings.Index(ours, "#define GOCCL_TWINS"):strings.Index(ours, "#undef GOCCL_TWINS")]
	// These two are in other headers of theirs.
	prototypes = regexp.MustCompile(`.*(ncclCommQueryProperties|ncclCheckpoint).*`).ReplaceAllString(prototypes, "")
	must(t, os.WriteFile(dir+"/again.c", []byte("#include <nccl.h>\n"+prototypes), 0o600))
	must(t, compile(dir+"/again.o", append(theirs, "-c", dir+"/again.c")...))

	must(t, buildAll())
	must(t, compileScenarios(dir+"/scenarios", theirs...))
	for name := range strings.FieldsSeq(run(t, nil, dir+"/scenarios")) {
		t.Run(name, func(t *testing.T) { run(t, nil, dir+"/scenarios", name) })
	}
}

func TestTheDocsListEveryFunction(t *testing.T) {
	table, refused := read(t, root+"/docs/reference/nccl-api.md"), read(t, root+"/capi/front/nccl_unsupported.c")
	missing := table[strings.Index(table, "## Functions that are refused"):]
	for _, name := range exports(t, "libnccl.so.2") {
		quoted, isRefused := "`"+name+"`", regexp.MustCompile(`\b`+name+`\b`).MatchString(refused)
		if strings.HasPrefix(name, "nccl") && (!strings.Contains(table, quoted) || isRefused != strings.Contains(missing, quoted)) {
			t.Errorf("%s is missing from docs/reference/nccl-api.md, or in the wrong table", name)
		}
	}
}
