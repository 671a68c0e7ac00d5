package units

import "testing"

func TestSizes(t *testing.T) {
	for text, want := range map[string]int64{
		"14GB": 14e9, " 14 gb ": 14e9, "32MiB": 32 << 20, "4M": 4 << 20, "1.5kB": 1500, "0": 0, "8 bytes": 8, "1e6": 1e6,
		"": -1, "-1": -1, "1e30": -1, "4 Gbit": -1, "GB": -1, "0.5": -1,
	} {
		if got, err := ParseSize(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q: got %d, %v", text, got, err)
		}
	}
}

func TestSpeeds(t *testing.T) {
	for text, want := range map[string]float64{
		"450GB/s": 450e9, "1Gbit/s": 125e6, "1gbit": 125e6, "100 Gb/s": 12.5e9, "25gbps": 25e9 / 8, "1GiB/s": 1 << 30,
		"32 GBps": 32e9, "10gb/s": -1, "10G": -1, "0GB/s": -1, "fast": -1,
	} {
		if got, err := ParseSpeed(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}
