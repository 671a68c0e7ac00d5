package core

import (
	"testing"
	"time"
)

func TestTheInitTimeoutIsTheSettingsOrElseTheConfigs(t *testing.T) {
	for _, c := range []struct {
		setting      string
		config, want time.Duration
	}{{"", 0, 5 * time.Minute}, {"", time.Hour, time.Hour}, {"", time.Second, time.Second}, {"10min", time.Hour, 10 * time.Minute}} {
		t.Setenv("GOCCL_INIT_TIMEOUT", c.setting)
		if got, err := (Config{InitTimeout: c.config}).InitLimit(); got != c.want || err != nil {
			t.Errorf("%+v gave %v, %v", c, got, err)
		}
	}
}
