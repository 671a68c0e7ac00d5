package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestServersAsPeopleListThem(t *testing.T) {
	for text, want := range map[string]string{
		"b:2,a:1":                 "a:1 b:2",
		" A:1 , b:2, ":            "a:1 b:2",
		"a:1 b:2;a:1":             "a:1 b:2",
		"goccl://a:1/,b":          "a:1 b:29550",
		"[::1]:7,[::2],fd00::3":   "[::1]:7 [::2]:29550 [fd00::3]:29550",
		"10.0.0.1,10.0.0.1:29550": "10.0.0.1:29550",
	} {
		if got := strings.Join(mustLoad(t, "", "", "GOCCL_REDUCERS="+text).Reducers, " "); got != want {
			t.Errorf("%q gives %q, want %q", text, got, want)
		}
	}
	var many []string
	for port := range MostReducers + 1 {
		many = append(many, fmt.Sprint("a:", 1+port))
	}
	for text, part := range map[string]string{
		"a:0": "host:port", "a:": "host:port", ":1": "host:port", "a:1:2": "host:port", "http://a:1": "host:port", "a:65536": "host:port",
		strings.Join(many, ","): "the limit is 64",
	} {
		_, err := loadWith(t, "", "", "GOCCL_REDUCERS="+text)
		wantRefusal(t, err, part)
	}
}
