package capi_test

import (
	"strings"
	"testing"
)

func TestAJobScriptThatSuitsNCCLStartsAndWarns(t *testing.T) {
	env := []string{"NCCL_DEBUG=WARN,VERSION", "NCCL_P2P_LEVEL=NODE", "NCCL_P2P_DISABLE=NVL", "NCCL_CONF_FILE=/no/such/file", "NCCL_COMM_BLOCKING=2"}
	out := run(t, env, scenarios(t), "plainJob")
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		wantParts(t, out, "WARN [ENV] "+name+`="`+value+`"`)
	}
}

func TestAUserWithNoHomeDirectoryIsNotNoticed(t *testing.T) {
	for _, home := range []string{"--unset=HOME", "HOME=/nonexistent"} {
		if out := run(t, nil, "env", home, scenarios(t), "plainJob"); out != "" {
			t.Errorf("with %s it printed:\n%s", home, out)
		}
	}
}
