package topo

import "testing"

func TestADumpOfTwoHostsWithSharedGPUs(t *testing.T) {
	hosts, err := ReadHosts("testdata/two_hosts.xml")
	if err != nil || len(hosts) != 2 {
		t.Fatal(hosts, err)
	}
	for i, want := range []string{"NV18", "NV4"} {
		gpus := hosts[i].Devices(GPU)
		if len(gpus) != 2 || Between(gpus[0].Node, gpus[1].Node).String() != want {
			t.Errorf("host %d should have two GPUs joined by %s:\n%s", i, want, matrix(hosts[i]))
		}
	}
	if speed := hosts[0].Devices(NIC)[0].Speed(); speed != 400e9/8 {
		t.Errorf("an adapter of 400 Gbit/s has %v bytes a second", speed)
	}
	for busID, want := range map[string]int{"0000:3a:00.0": 1, "0000:2a:00.0": 0, "0000:18:00.0": 0, "0000:77:00.0": 0} {
		found := new(Machine)
		found.cpu(0).addChild(&Node{Kind: GPU, BusID: busID})
		if bestMatch(hosts, found) != hosts[want] {
			t.Errorf("a machine with a GPU at %s should take host %d", busID, want)
		}
	}
}
