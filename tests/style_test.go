package tests

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// goFiles lists the project's Go source.
func goFiles(t *testing.T) (paths []string) {
	t.Helper()
	for _, root := range []string{"capi", "cmd", "core", "internal", "tests", "transport"} {
		if err := filepath.WalkDir("../"+root, func(path string, _ fs.DirEntry, err error) error {
			if strings.HasSuffix(path, ".go") && !strings.Contains(path, "/testdata/") {
				paths = append(paths, path)
			}
			return err
		}); err != nil {
			t.Fatal(err)
		}
	}
	return paths
}

func TestEveryPackageExplainsItself(t *testing.T) {
	checked := map[string]bool{}
	for _, path := range goFiles(t) {
		doc := filepath.Join(filepath.Dir(path), "doc.go")
		if checked[doc] {
			continue
		}
		checked[doc] = true
		if _, err := os.Stat(doc); err != nil {
			t.Error(err)
		}
	}
}

// hidesAnAction reports whether a header does more than declare variables, or call a function and test its error.
func hidesAnAction(init ast.Stmt, condition ast.Expr) bool {
	assignment, ok := init.(*ast.AssignStmt)
	if init == nil || ok && assignment.Tok == token.DEFINE {
		return false
	}
	isErr := func(e ast.Expr) bool {
		name, ok := e.(*ast.Ident)
		return ok && name.Name == "err"
	}
	comparison, compares := condition.(*ast.BinaryExpr)
	return !ok || !compares || !isErr(comparison.X) || !isErr(assignment.Lhs[len(assignment.Lhs)-1])
}

// hiddenActions parses source, or the file at path if that is nil.
func hiddenActions(t *testing.T, path string, source any) (found []token.Position) {
	t.Helper()
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, path, source, parser.ParseComments)
	if err != nil {
		t.Fatal(err)
	}
	ast.Inspect(file, func(node ast.Node) bool {
		hides := false
		switch s := node.(type) {
		case *ast.IfStmt:
			hides = hidesAnAction(s.Init, s.Cond)
		case *ast.SwitchStmt:
			hides = hidesAnAction(s.Init, nil)
		}
		if hides {
			found = append(found, files.Position(node.Pos()))
		}
		return !ast.IsGenerated(file)
	})
	return found
}

func TestNoHeaderHidesAnAction(t *testing.T) {
	const sample = `package p; func f() { if g(); x {}; if n++; x {}; switch x = y; {}; if err = g(); err != nil {}; if y := g(); y {} }`
	if found := hiddenActions(t, "sample.go", sample); len(found) != 3 {
		t.Fatalf("the sample has three, but the search found %v", found)
	}
	for _, path := range goFiles(t) {
		for _, at := range hiddenActions(t, path, nil) {
			t.Errorf("%v: give the action a line of its own", at)
		}
	}
}

// Ranks that are forks of one process draw the same numbers from math/rand. See package internal/random.
func TestNoIdentityComesFromMathRand(t *testing.T) {
	draws := regexp.MustCompile(`\brand\.(Uint64|Uint32|Uint|Int64|Int32|Int)\(\)`)
	for _, path := range goFiles(t) {
		if found := draws.FindString(read(t, path)); found != "" && !strings.HasSuffix(path, "_test.go") {
			t.Errorf("%s has %s: use random.Uint64", path, found)
		}
	}
}
